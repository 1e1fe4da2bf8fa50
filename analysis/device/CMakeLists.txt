find_package(Threads REQUIRED)
add_executable(bento-stopwatch kernels.c stopwatch.c)
target_link_libraries(bento-stopwatch PRIVATE Threads::Threads)
# An unoptimised build would time its own bookkeeping.
target_compile_options(bento-stopwatch PRIVATE -O2)
install(TARGETS bento-stopwatch DESTINATION ${BENTO_DATA_DIR}/analysis/device
        COMPONENT wheel EXCLUDE_FROM_ALL)
