if(NOT TARGET benchmark::benchmark)
  find_package(benchmark 1.7 REQUIRED)
endif()

# One library for each folder. Each may include from those before it, and from no other.
set(layers . backend/protocol backend ranks verdicts verdicts/legal verdicts/routing verdicts/lattice verdicts/probe verdicts/bound
           judge properties check diagnose bench identify store runs ceilings fuzz selftest verify nightly cli)
moecheck_layers(harness ${layers})
target_link_libraries(harness_base PUBLIC moecheck_cases moecheck_reports moecheck_abi)
target_include_directories(harness_base SYSTEM PUBLIC ${XXHASH_INCLUDE_DIR})
if(MOECHECK_SANITIZE)  # for RapidJSON, as in json/
  target_compile_options(harness_backend_protocol PRIVATE -fno-sanitize=pointer-overflow)
endif()
target_link_libraries(harness_backend PRIVATE benchmark::benchmark)
target_link_libraries(harness_diagnose PUBLIC moecheck_faults PRIVATE rapidcheck)
target_link_libraries(harness_fuzz PRIVATE rapidcheck)
# These mostly steer the work of others, and are slow to compile at -O2.
foreach(library ranks store runs ceilings selftest verify nightly cli)
  target_compile_options(harness_${library} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

# These run once for each weight, or for each value of each route.
foreach(library lattice probe)
  target_compile_options(harness_verdicts_${library} PRIVATE $<$<CONFIG:Release>:-O3>)
endforeach()

include(verdicts/bound/bound.cmake)

set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS MOECHECK_VERSION="${PROJECT_VERSION}")

include(backend/worker.cmake)
include(ranks/ranks.cmake)
include(entry/entry.cmake)

add_executable(moecheck cli/main.cpp)
target_link_libraries(moecheck PRIVATE harness_cli CLI11::CLI11)
# CLI11 is slow to optimize. But the whole program gets this file's copies of the standard library's templates, so not -O0.
target_compile_options(moecheck PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(moecheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(moecheck moecheck_runtime)
install(TARGETS moecheck)

if(MOECHECK_TESTS)
  include(tests/plugins/plugins.cmake)
  file(GLOB sources CONFIGURE_DEPENDS tests/support/*.cpp)
  add_library(harness_test_support STATIC ${sources})
  target_link_libraries(harness_test_support PUBLIC harness_cli)
  moecheck_tests(harness_test_support)
  target_sources(staging_test PRIVATE backend/worker/staging.cpp)
  moecheck_benchmarks(harness_test_support)
endif()
