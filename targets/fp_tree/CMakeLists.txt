enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(fastest FLUSH="clwb" FENCE="sfence")

add_library(fptree_inner OBJECT inner.cpp)
set(sources tree.cpp $<TARGET_OBJECTS:fptree_inner>)
add_target(fptree SOURCES ${sources})
add_target(fptree-expert SOURCES ${sources} DEFINES EXPERT ${fastest})
add_target(fptree-caches SOURCES ${sources} DEFINES EXPERT PERSISTENT_CACHES)
add_target(fptree-window SOURCES ${sources} POOL targets_window_pool)

# The plain operations are compiled as the interleaved ones are, so the two compare fairly.
add_executable(fptree-interleaved ${sources} interleaved.cpp interleaved_main.cpp ../common/heap.c)
target_compile_definitions(fptree-interleaved PRIVATE ${fastest})
target_include_directories(fptree-interleaved PRIVATE ../common)
target_link_libraries(fptree-interleaved PRIVATE pmruntime targets_file_pool)
set_target_properties(fptree-interleaved PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/targets)
