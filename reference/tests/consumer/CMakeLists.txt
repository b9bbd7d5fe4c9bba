# A kernel author's project, built against an installed moecheck.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(moecheck REQUIRED)
find_package(GTest REQUIRED)

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE moecheck::reference GTest::gtest_main)
