# The program that loads plug-ins.
file(GLOB worker_sources CONFIGURE_DEPENDS backend/worker/*.cpp)
add_executable(moecheck-worker ${worker_sources})
target_link_libraries(moecheck-worker PRIVATE harness_backend_protocol moecheck_abi ${CMAKE_DL_LIBS})
set_target_properties(moecheck-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR})
install(TARGETS moecheck-worker RUNTIME DESTINATION ${MOECHECK_PRIVATE_DIR})
add_dependencies(moecheck_runtime moecheck-worker)
