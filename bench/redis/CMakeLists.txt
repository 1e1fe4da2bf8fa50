find_package(Threads REQUIRED)
add_executable(redis_load redis_load.c)
target_include_directories(redis_load PRIVATE ${PROJECT_SOURCE_DIR}/targets/common ${PROJECT_SOURCE_DIR}/targets/driver)
