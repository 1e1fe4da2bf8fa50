# The library that `bento window` preloads. It stands alone, and so needs only libc.
find_package(Threads REQUIRED)
include(GNUInstallDirs)

add_library(pmruntime-window MODULE
  barriers.c family.c logs.c patterns.c pools.c reads.c saver.c signals.c startup.c support.c
  writes.c)
target_compile_definitions(pmruntime-window PRIVATE _GNU_SOURCE)
# The wrappers define the very names that fortified headers replace, and pass on null pointers.
target_compile_options(pmruntime-window PRIVATE -U_FORTIFY_SOURCE -fno-delete-null-pointer-checks)
target_link_libraries(pmruntime-window PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(pmruntime-window PRIVATE LINKER:-z,now)
set_target_properties(pmruntime-window PROPERTIES
  C_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(DEFINED BENTO_DATA_DIR)
  install(TARGETS pmruntime-window
    DESTINATION ${BENTO_DATA_DIR}/pmruntime COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(NOT SKBUILD)
  install(TARGETS pmruntime-window DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
