moecheck_library(moecheck_json)
target_link_libraries(moecheck_json PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(moecheck_json SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIR})
