foreach(flavour pmruntime pmruntime_legacy)
  string(REPLACE pmruntime "" suffix ${flavour})
  add_executable(pmr_workload${suffix} workload.c workload_subjects.c)
  target_link_libraries(pmr_workload${suffix} PRIVATE ${flavour})
endforeach()

find_package(PkgConfig)
pkg_check_modules(PMDK IMPORTED_TARGET libpmem libpmemblk libpmemlog libpmemobj)
if(NOT PMDK_FOUND)
  message(WARNING "PMDK is missing: the runtime and wal suites are not built")
  return()
endif()

add_library(pmr_measure_objects OBJECT
  appenders.c measure.c measure_cells.c measure_logs.c measure_pages.c)
target_compile_definitions(pmr_measure_objects PRIVATE _GNU_SOURCE)
target_include_directories(pmr_measure_objects PRIVATE ${pmruntime_SOURCE_DIR}/include)
target_link_libraries(pmr_measure_objects PUBLIC PkgConfig::PMDK)

get_target_property(sources pmruntime SOURCES)
list(TRANSFORM sources PREPEND ${pmruntime_SOURCE_DIR}/)
add_library(pmruntime_ordered STATIC ${sources})
target_compile_definitions(pmruntime_ordered PRIVATE _GNU_SOURCE PMR_ORDERED)
target_include_directories(pmruntime_ordered PRIVATE ${pmruntime_SOURCE_DIR}/include)
set_target_properties(pmruntime_ordered PROPERTIES
  C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

foreach(flavour pmruntime pmruntime_legacy pmruntime_ordered)
  string(REPLACE pmruntime "" suffix ${flavour})
  add_executable(pmr_measure${suffix})
  target_link_libraries(pmr_measure${suffix} PRIVATE pmr_measure_objects ${flavour})
endforeach()
