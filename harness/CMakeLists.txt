moecheck_library(moecheck_harness check commands diagnose identify verdicts verify worker)
target_link_libraries(moecheck_harness PUBLIC moecheck_cases moecheck_reports moecheck_abi
                                       PRIVATE Eigen3::Eigen rapidcheck)
target_include_directories(moecheck_harness SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

include(worker/worker.cmake OPTIONAL)

moecheck_tests(moecheck_harness)
moecheck_benchmarks(moecheck_harness)
