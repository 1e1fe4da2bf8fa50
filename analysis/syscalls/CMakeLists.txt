find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(table ${PROJECT_SOURCE_DIR}/bento/running/syscalls)
add_custom_command(OUTPUT syscall_names.h syscall_table.c
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate.py ${table}/table.py
          ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS generate.py ${table}/table.py ${table}/x86_64.txt)

add_library(bento-syscalls STATIC syscall_names.h syscall_table.c)
target_include_directories(bento-syscalls PUBLIC . ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(bento-syscalls PUBLIC _GNU_SOURCE)
# The probe links it, and has no library.
target_compile_options(bento-syscalls PRIVATE -fPIC -fno-sanitize=all -fno-lto)
