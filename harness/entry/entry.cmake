# The library that Python loads to judge tensors in its own process. It has a folder of its own, since any library
# beside the worker is taken for a backend.
add_library(moecheck_entry MODULE entry/entry.cpp entry/requests.cpp)
target_link_libraries(moecheck_entry PRIVATE harness_diagnose)
target_compile_options(moecheck_entry PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_options(moecheck_entry PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(moecheck_entry PROPERTIES
  OUTPUT_NAME entry PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR}/python-entry)
install(TARGETS moecheck_entry LIBRARY DESTINATION ${MOECHECK_PRIVATE_DIR}/python-entry)
add_dependencies(moecheck_runtime moecheck_entry)
