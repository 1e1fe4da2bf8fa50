add_executable(flushing flushing.c)
target_compile_definitions(flushing PRIVATE _GNU_SOURCE)
add_executable(growing growing.c)
