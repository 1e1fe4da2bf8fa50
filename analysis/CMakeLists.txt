add_library(bento-recorder STATIC recorder/recorder.c recorder/supervisor.c recorder/table.c)
target_include_directories(bento-recorder PUBLIC recorder)
target_compile_definitions(bento-recorder PUBLIC _GNU_SOURCE)

add_executable(bento-observer
  observer/code.c observer/execute.c observer/main.c observer/memory.c observer/stores.c
  observer/syscalls.c observer/tasks.c)
target_link_libraries(bento-observer bento-recorder)

install(TARGETS bento-observer
  DESTINATION ${BENTO_DATA_DIR}/analysis COMPONENT wheel EXCLUDE_FROM_ALL)
