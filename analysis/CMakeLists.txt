add_subdirectory(syscalls)

# Each engine compiles these in its own way.
set(watching syscalls/files.c syscalls/names.c syscalls/outputs.c)

add_library(bento-recorder STATIC
  recorder/notes.c recorder/recorder.c recorder/supervisor.c recorder/table.c)
target_include_directories(bento-recorder PUBLIC recorder)
target_link_libraries(bento-recorder bento-syscalls)

add_executable(bento-observer
  observer/code.c observer/execute.c observer/main.c observer/memory.c observer/signals.c
  observer/stores.c observer/syscalls.c observer/tasks.c observer/watch.c observer/watching.c
  ${watching})
target_link_libraries(bento-observer bento-recorder)

add_executable(bento-collector collector/collector.c collector/holds.c recorder/exec.c)
target_link_libraries(bento-collector bento-recorder)

# It runs between any two instructions of another program, whatever the build type.
enable_language(ASM)
add_executable(bento-probe
  probe/cache.c probe/decode.c probe/emit.c probe/entry.S probe/instrument.c
  probe/holding.c probe/loads.c probe/log.c probe/messages.c
  probe/observe.c probe/paths.c probe/regions.c probe/rseq.c
  probe/signals.c probe/start.c probe/support.c probe/syscalls.c probe/threads.c probe/translate.c
  probe/watching.c recorder/exec.c ${watching})
target_link_libraries(bento-probe bento-syscalls)
target_include_directories(bento-probe PRIVATE recorder)
target_compile_options(bento-probe PRIVATE
  -O2 -ffreestanding -fpie -fvisibility=hidden -mgeneral-regs-only -fno-jump-tables
  -fno-stack-protector -fno-sanitize=all -fno-lto -fcf-protection=none
  -fno-asynchronous-unwind-tables -fno-strict-aliasing -U_FORTIFY_SOURCE)
target_link_options(bento-probe PRIVATE
  -nostdlib -static-pie -fno-sanitize=all)

add_custom_target(analysis DEPENDS bento-observer bento-collector bento-probe)

set(home ${BENTO_DATA_DIR}/analysis)
install(TARGETS bento-observer bento-collector bento-probe
  DESTINATION ${home} COMPONENT wheel EXCLUDE_FROM_ALL)
# The Pin tool is built on the user's machine, against the user's kit.
install(DIRECTORY pin DESTINATION ${home} COMPONENT wheel EXCLUDE_FROM_ALL)

add_subdirectory(device)
add_subdirectory(view)
