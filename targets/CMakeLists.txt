add_library(targets_driver OBJECT
  common/heap.c driver/check.c driver/main.c driver/run.c driver/script.c)
target_include_directories(targets_driver PUBLIC common)
add_library(targets_index STATIC common/index.c)
add_library(targets_file_pool STATIC common/pool.c)

# add_target(NAME SOURCES file... [DEFINES macro...] [POOL library]) builds build/targets/NAME from
# an index, the driver, and a library that implements pool.h.
function(add_target name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" POOL "SOURCES;DEFINES")
  if(NOT arg_POOL)
    set(arg_POOL targets_file_pool)
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_compile_definitions(${name} PRIVATE ${arg_DEFINES})
  target_link_libraries(${name} PRIVATE targets_driver targets_index ${arg_POOL})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/targets)
endfunction()

# NAME uses clflush and mfence; NAME-FLUSH-FENCE uses each of the other five pairs.
function(add_with_every_pair name source)
  add_target(${name} SOURCES ${source} DEFINES ${ARGN})
  foreach(flush clflush clflushopt clwb)
    foreach(fence mfence sfence)
      if(NOT "${flush}-${fence}" STREQUAL clflush-mfence)
        add_target(${name}-${flush}-${fence} SOURCES ${source}
          DEFINES ${ARGN} FLUSH="${flush}" FENCE="${fence}")
      endif()
    endforeach()
  endforeach()
endfunction()

foreach(index levelhash fastfair woart)
  add_with_every_pair(${index} ${index}.c)
  add_target(${index}-expert SOURCES ${index}.c DEFINES EXPERT FLUSH="clwb" FENCE="sfence")
  add_target(${index}-caches SOURCES ${index}.c DEFINES EXPERT PERSISTENT_CACHES)
endforeach()
add_with_every_pair(levelhash-optimized levelhash.c OPTIMIZED)
add_with_every_pair(levelhash-ff levelhash.c FF)
add_with_every_pair(levelhash-sff levelhash.c SFF)
add_with_every_pair(fastfair-unaware fastfair.c CACHE_UNAWARE)

file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
