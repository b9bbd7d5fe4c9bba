moecheck_library(moecheck_cases checkpoints files generate)
target_link_libraries(moecheck_cases PUBLIC moecheck_reference nlohmann_json::nlohmann_json)
file(GLOB suites CONFIGURE_DEPENDS suites/*.json)
moecheck_embed(moecheck_cases embedded_suites ${suites})

moecheck_tests(moecheck_cases)
moecheck_benchmarks(moecheck_cases)
