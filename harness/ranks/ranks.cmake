add_library(moecheck_loopback MODULE ranks/loopback/bind.c)
set_target_properties(moecheck_loopback PROPERTIES
  OUTPUT_NAME loopback PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR}/mpi)
target_compile_options(moecheck_loopback PRIVATE -fno-sanitize=all)  # it is loaded into mpirun
install(TARGETS moecheck_loopback LIBRARY DESTINATION ${MOECHECK_PRIVATE_DIR}/mpi)
add_dependencies(moecheck_runtime moecheck_loopback)
