# Plug-ins that misbehave on purpose, as build/tests/plugins/NAME.so.
function(test_plugin name)
  add_library(test_plugin_${name} MODULE ${ARGN})
  target_link_libraries(test_plugin_${name} PRIVATE moecheck_abi m ${CMAKE_DL_LIBS})
  set_target_properties(test_plugin_${name} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
  add_dependencies(moecheck_runtime test_plugin_${name})
endfunction()

foreach(variant host device batching no_device wrong_abi no_symbol)
  test_plugin(${variant} tests/plugins/misbehaving.c)
  string(TOUPPER ${variant} definition)
  target_compile_definitions(test_plugin_${variant} PRIVATE VARIANT_${definition})
  target_compile_options(test_plugin_${variant} PRIVATE -O0 -Wno-unused-parameter -fno-sanitize=all)
endforeach()
target_sources(test_plugin_device PRIVATE tests/plugins/fake_device.c)
target_sources(test_plugin_batching PRIVATE tests/plugins/fake_device.c tests/plugins/batching_device.c)
target_compile_definitions(test_plugin_batching PRIVATE VARIANT_DEVICE)

test_plugin(flawed tests/plugins/flawed.c tests/plugins/fake_device.c)
# Many tests wait for its sums, which are ten times as slow under the sanitizers.
target_compile_options(test_plugin_flawed PRIVATE -O2 -Wno-unused-parameter -fno-sanitize=all)
test_plugin(faulty_ranks tests/plugins/faulty_ranks.c)
target_compile_definitions(test_plugin_faulty_ranks PRIVATE CPU_BACKEND="$<TARGET_FILE:backend_cpu>")
test_plugin(short_sums tests/plugins/short_sums.c)
test_plugin(slowed tests/plugins/slowed.c)  # for benchmarks/gate_rates.py
# Its own test builds it outside the tree. This copy serves the linter, and as a backend without ceilings.
test_plugin(example ${PROJECT_SOURCE_DIR}/backends/example/example.c)
