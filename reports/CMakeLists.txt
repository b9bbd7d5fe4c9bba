moecheck_library(moecheck_reports exports gate)
target_include_directories(moecheck_reports PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(moecheck_reports PUBLIC fmt::fmt PRIVATE nlohmann_json::nlohmann_json)

moecheck_tests(moecheck_reports)
