cmake_minimum_required(VERSION 3.20)
project(pmruntime VERSION 1.0.0 LANGUAGES C)

# bento's wheel needs only two parts compiled: the library that `bento window` preloads, and the
# routines that `bento patch --redirect` carries.
set(window_core src/window/core/faults.c src/window/core/saver.c src/window/core/signals.c)
add_subdirectory(preload)
if(DEFINED BENTO_DATA_DIR)
  set(routines ${PROJECT_SOURCE_DIR}/redirect/routines.S)
  add_custom_command(OUTPUT redirect.o
    COMMAND ${CMAKE_C_COMPILER} -c ${routines} -o redirect.o
    DEPENDS ${routines}
    VERBATIM)
  add_custom_target(pmruntime_redirect ALL DEPENDS redirect.o)
  install(FILES ${PROJECT_BINARY_DIR}/redirect.o
    DESTINATION ${BENTO_DATA_DIR}/pmruntime COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(SKBUILD)
  return()
endif()

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

set(sources
  src/cell_formats.c
  src/cells.c
  src/cpu.c
  src/fam.c
  src/log.c
  src/log_formats.c
  src/pages.c
  src/pages_calibrate.c
  src/pages_write.c
  src/persist.c
  src/pool.c
  src/pool_file.c
  src/pool_mapped.c
  src/popcount.c
  src/region.c
  src/region_list.c
  src/status.c
  src/stream.c
  src/window/kind.c
  src/window/saver.c
  src/window/signals.c
  src/window/tracking.c
  src/window/window.c
  ${window_core}
)

# Relative paths keep the pkg-config files right wherever the installation is moved.
file(RELATIVE_PATH prefix_from_pkgconfig
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH includedir_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

function(add_flavour name)
  add_library(${name} ${sources})
  add_library(pmruntime::${name} ALIAS ${name})
  target_compile_features(${name} PRIVATE c_std_11)
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE ${ARGN})
  target_include_directories(${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${name} PUBLIC Threads::Threads)
  set_target_properties(${name} PROPERTIES
    C_VISIBILITY_PRESET hidden
    POSITION_INDEPENDENT_CODE ON
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR})
  configure_file(cmake/pmruntime.pc.in ${name}.pc @ONLY)
  install(TARGETS ${name} EXPORT pmruntime-targets)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

add_flavour(pmruntime)
add_flavour(pmruntime_legacy PMR_LEGACY)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pmruntime)
write_basic_package_version_file(pmruntime-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT pmruntime-targets NAMESPACE pmruntime:: DESTINATION ${package_folder})
install(FILES cmake/pmruntime-config.cmake ${PROJECT_BINARY_DIR}/pmruntime-config-version.cmake
  DESTINATION ${package_folder})

add_executable(kvstore examples/kvstore.c)
target_link_libraries(kvstore PRIVATE pmruntime::pmruntime)
