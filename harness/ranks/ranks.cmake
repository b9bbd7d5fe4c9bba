add_library(moecheck_loopback MODULE ranks/loopback/bind.c)
set_target_properties(moecheck_loopback PROPERTIES
  OUTPUT_NAME loopback PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR}/mpi)
target_compile_options(moecheck_loopback PRIVATE -fno-sanitize=all)  # it is loaded into mpirun
install(TARGETS moecheck_loopback LIBRARY DESTINATION ${MOECHECK_PRIVATE_DIR}/mpi)
add_dependencies(moecheck_runtime moecheck_loopback)

if(MOECHECK_TESTS)
  add_library(test_plugin_faulty_ranks MODULE tests/plugins/faulty_ranks.c)
  target_link_libraries(test_plugin_faulty_ranks PRIVATE moecheck_abi ${CMAKE_DL_LIBS})
  target_compile_definitions(test_plugin_faulty_ranks PRIVATE CPU_BACKEND="$<TARGET_FILE:backend_cpu>")
  set_target_properties(test_plugin_faulty_ranks PROPERTIES
    OUTPUT_NAME faulty_ranks PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
  add_dependencies(moecheck_test_plugins test_plugin_faulty_ranks)
endif()
