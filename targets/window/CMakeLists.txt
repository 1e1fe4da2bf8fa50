# NAME-window is the index, unchanged, on a save-window pool.
add_library(targets_window_pool STATIC pool.c)
target_include_directories(targets_window_pool PRIVATE ../common)
target_link_libraries(targets_window_pool PRIVATE pmruntime)

foreach(index levelhash fastfair woart)
  add_target(${index}-window SOURCES ../${index}.c POOL targets_window_pool)
endforeach()
