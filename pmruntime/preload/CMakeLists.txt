# The library that `bento window` preloads. It holds the windows' core, and needs only libc.
find_package(Threads REQUIRED)
include(GNUInstallDirs)

list(TRANSFORM window_core PREPEND ../)
add_library(pmruntime-window MODULE
  barriers.c family.c logs.c masks.c notice.c patterns.c pools.c reads.c saver.c signals.c
  startup.c support.c writes.c ${window_core})
target_include_directories(pmruntime-window PRIVATE . ../src/window/core)
target_compile_definitions(pmruntime-window PRIVATE _GNU_SOURCE PMR_PRELOAD)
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
