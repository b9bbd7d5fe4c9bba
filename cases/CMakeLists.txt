moecheck_library(moecheck_cases checkpoints files generate)
target_link_libraries(moecheck_cases PUBLIC moecheck_reference moecheck_json PRIVATE ${PCRE2_LIBRARY})
target_include_directories(moecheck_cases SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR})
file(GLOB suites CONFIGURE_DEPENDS suites/*.json)
moecheck_embed(moecheck_cases embedded_suites ${suites})
moecheck_embed(moecheck_cases embedded_families checkpoints/families.json)

moecheck_tests(moecheck_cases)
moecheck_benchmarks(moecheck_cases)
