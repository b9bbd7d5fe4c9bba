moecheck_library(moecheck_reports compare dashboard exports gate hardware migration)
target_include_directories(moecheck_reports PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(moecheck_reports PUBLIC moecheck_json)
target_include_directories(moecheck_reports SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
moecheck_embed(moecheck_reports embedded_hardware hardware/devices.json)
include(dashboard/dashboard.cmake)

moecheck_tests(moecheck_reports)
