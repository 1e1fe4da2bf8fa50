set(targets ${PROJECT_SOURCE_DIR}/targets)
add_executable(softpm-store main.c stores.c ${targets}/driver/script.c)
target_include_directories(softpm-store PRIVATE ${targets}/common ${targets}/driver)
target_link_libraries(softpm-store PRIVATE pmruntime)
