moecheck_library(moecheck_json)
target_link_libraries(moecheck_json PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(moecheck_json SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIR})
if(MOECHECK_SANITIZE)  # RapidJSON 1.1 adds to a null pointer to learn that its stack needs room
  target_compile_options(moecheck_json PRIVATE -fno-sanitize=pointer-overflow)
endif()
