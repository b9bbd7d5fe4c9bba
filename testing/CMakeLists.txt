moecheck_library(moecheck_testing)
target_link_libraries(moecheck_testing PUBLIC GTest::gmock_main rapidcheck rapidcheck_gtest)
set_source_files_properties(paths.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOECHECK_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";MOECHECK_BUILD_DIR=\"${PROJECT_BINARY_DIR}\"")
# As the tests are compiled, so that they can use its precompiled header.
set_target_properties(moecheck_testing PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(moecheck_testing PRIVATE -O0 -fPIE)
if(CMAKE_UNITY_BUILD)
  target_precompile_headers(moecheck_testing PRIVATE <gmock/gmock.h> <gtest/gtest.h> <algorithm> <cmath> <filesystem>
                            <fstream> <random> <ranges> <span>)
endif()
