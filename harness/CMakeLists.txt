find_package(benchmark 1.7 REQUIRED)

moecheck_library(moecheck_harness ceilings check commands diagnose fuzz gate identify properties ranks runs selftest verdicts verify worker)
target_link_libraries(moecheck_harness PUBLIC moecheck_cases moecheck_faults moecheck_reports moecheck_abi
                                       PRIVATE benchmark::benchmark rapidcheck)
target_include_directories(moecheck_harness SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS MOECHECK_VERSION="${PROJECT_VERSION}")

include(worker/worker.cmake OPTIONAL)
include(ranks/ranks.cmake)

add_executable(moecheck cli/main.cpp)
target_link_libraries(moecheck PRIVATE moecheck_harness CLI11::CLI11)
target_compile_options(moecheck PRIVATE -O0)  # it only parses arguments, and CLI11 is slow to optimize
set_target_properties(moecheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(moecheck moecheck_runtime)
install(TARGETS moecheck)

moecheck_tests(moecheck_harness)
moecheck_benchmarks(moecheck_harness)

if(MOECHECK_TESTS)
  # For benchmarks/gate_rates.py.
  add_library(test_plugin_slowed MODULE tests/plugins/slowed.c)
  target_link_libraries(test_plugin_slowed PRIVATE moecheck_abi ${CMAKE_DL_LIBS})
  set_target_properties(test_plugin_slowed PROPERTIES
    OUTPUT_NAME slowed PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
  add_dependencies(moecheck_test_plugins test_plugin_slowed)
endif()
