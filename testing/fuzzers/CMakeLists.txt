# One libFuzzer program holds all targets. Without sanitizers it is never built, but the linter sees it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moecheck-fuzzer EXCLUDE_FROM_ALL ${sources})
target_link_libraries(moecheck-fuzzer PRIVATE moecheck_cases harness_backend_protocol moecheck_reports)
target_compile_definitions(moecheck-fuzzer PRIVATE MOECHECK_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_target_properties(moecheck-fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT MOECHECK_SANITIZE)
  return()
endif()

target_link_options(moecheck-fuzzer PRIVATE -fsanitize=fuzzer)
# The tests share these libraries, so they get edge counters alone: tracing comparisons slows their loops.
foreach(library moecheck_json moecheck_cases harness_backend_protocol moecheck_reference moecheck_reports)
  target_compile_options(${library} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table
                         -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/uncounted.txt)
endforeach()
