add_library(bento-recorder STATIC recorder/recorder.c recorder/supervisor.c recorder/table.c)
target_include_directories(bento-recorder PUBLIC recorder)
target_compile_definitions(bento-recorder PUBLIC _GNU_SOURCE)

add_executable(bento-observer
  observer/code.c observer/execute.c observer/main.c observer/memory.c observer/signals.c
  observer/stores.c observer/syscalls.c observer/tasks.c observer/watch.c)
target_link_libraries(bento-observer bento-recorder)

add_executable(bento-collector probe/collector.c)
target_link_libraries(bento-collector bento-recorder)

# It runs between any two instructions of another program, whatever the build type.
add_executable(bento-probe probe/entry.c probe/probe.c)
target_include_directories(bento-probe PRIVATE recorder)
target_compile_options(bento-probe PRIVATE
  -O2 -ffreestanding -fpie -fvisibility=hidden -mgeneral-regs-only -fno-jump-tables
  -fno-stack-protector -fno-sanitize=all -fno-lto -fcf-protection=none
  -fno-asynchronous-unwind-tables)
target_link_options(bento-probe PRIVATE
  -nostdlib -static -fno-sanitize=all -Wl,--build-id=none,--no-relax
  -T ${CMAKE_CURRENT_SOURCE_DIR}/probe/probe.ld)
set_target_properties(bento-probe PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/probe/probe.ld)

add_custom_target(analysis DEPENDS bento-observer bento-collector bento-probe)

set(home ${BENTO_DATA_DIR}/analysis)
install(TARGETS bento-observer bento-collector bento-probe
  DESTINATION ${home} COMPONENT wheel EXCLUDE_FROM_ALL)
# The Pin tool is built on the user's machine, against the user's kit.
install(DIRECTORY pin probe recorder DESTINATION ${home} COMPONENT wheel EXCLUDE_FROM_ALL)

add_subdirectory(device)
