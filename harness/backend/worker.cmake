# The program that loads plug-ins, and the one through which Python reaches the reference.
file(GLOB worker_sources CONFIGURE_DEPENDS backend/worker/*.cpp)
add_executable(moecheck-worker ${worker_sources})
target_link_libraries(moecheck-worker PRIVATE harness_backend_protocol moecheck_abi ${CMAKE_DL_LIBS})

add_executable(moecheck-reference cli/reference/main.cpp)
target_link_libraries(moecheck-reference PRIVATE moecheck_cases)

set_target_properties(moecheck-worker moecheck-reference PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR})
install(TARGETS moecheck-worker moecheck-reference RUNTIME DESTINATION ${MOECHECK_PRIVATE_DIR})
add_dependencies(moecheck_runtime moecheck-worker moecheck-reference)

if(MOECHECK_TESTS)
  # Plug-ins that misbehave on purpose, as build/tests/plugins/NAME.so.
  add_custom_target(moecheck_test_plugins)
  foreach(variant host device no_device wrong_abi no_symbol)
    add_library(test_plugin_${variant} MODULE tests/plugins/misbehaving.c)
    target_link_libraries(test_plugin_${variant} PRIVATE moecheck_abi)
    string(TOUPPER ${variant} definition)
    target_compile_definitions(test_plugin_${variant} PRIVATE VARIANT_${definition})
    target_compile_options(test_plugin_${variant} PRIVATE -O0 -Wno-unused-parameter -fno-sanitize=all)
    set_target_properties(test_plugin_${variant} PROPERTIES
      OUTPUT_NAME ${variant} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
    add_dependencies(moecheck_test_plugins test_plugin_${variant})
  endforeach()
  target_sources(test_plugin_device PRIVATE tests/plugins/fake_device.c)

  add_library(test_plugin_flawed MODULE tests/plugins/flawed.c tests/plugins/fake_device.c)
  target_link_libraries(test_plugin_flawed PRIVATE moecheck_abi m)
  target_compile_options(test_plugin_flawed PRIVATE -Wno-unused-parameter)
  set_target_properties(test_plugin_flawed PROPERTIES
    OUTPUT_NAME flawed PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
  add_dependencies(moecheck_test_plugins test_plugin_flawed)
  add_dependencies(moecheck_runtime moecheck_test_plugins)

  # Its own test builds it outside the tree. This copy serves the linter, and as a backend without ceilings.
  add_library(example_backend MODULE ${PROJECT_SOURCE_DIR}/backends/example/example.c)
  target_link_libraries(example_backend PRIVATE moecheck_abi m)
  set_target_properties(example_backend PROPERTIES
    OUTPUT_NAME example PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
  add_dependencies(moecheck_test_plugins example_backend)
endif()
