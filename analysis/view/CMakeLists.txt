find_package(Threads REQUIRED)
add_executable(bento-view
  attributes.c caller.c confine.c descriptors.c entries.c family.c filter.c folders.c layer.c
  main.c opening.c pins.c places.c resolve.c signals.c sockets.c writes.c)
target_link_libraries(bento-view bento-syscalls Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(bento-view PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/analysis)
add_dependencies(analysis bento-view)
install(TARGETS bento-view DESTINATION ${BENTO_DATA_DIR}/analysis COMPONENT wheel EXCLUDE_FROM_ALL)
