# The few kinds of target that the project has. Sources are found by folder, so a new file needs no listing.

# The worker and the plug-ins live here, in the build tree and under an install prefix alike.
set(MOECHECK_PRIVATE_DIR lib/moecheck)

# Most of a file's compile time goes to the standard headers. So a unity build compiles each folder as one file,
# and names in anonymous namespaces must be unique within a folder.
function(moecheck_unite_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# moecheck_library(NAME [FOLDER...]): a static library of the .cpp files here and in the named folders.
function(moecheck_library name)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${patterns})
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  moecheck_unite_by_folder(${name})
endfunction()

# moecheck_layers(PREFIX FOLDER...): the static libraries PREFIX_FOLDER, each on top of the one before. The folder
# `.` gives PREFIX_base. A library fails to build if it includes from a later one.
function(moecheck_layers prefix)
  set(allowed "")
  foreach(folder ${ARGN})
    string(REPLACE "/" "_" name ${prefix}_${folder})
    string(REPLACE "." "base" name ${name})
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
    add_library(${name} STATIC ${sources})
    target_link_libraries(${name} PUBLIC ${below})
    moecheck_unite_by_folder(${name})
    list(APPEND allowed ${folder})
    add_custom_command(TARGET ${name} PRE_LINK VERBATIM
      COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -DFOLDER=${folder} "-DALLOWED=${allowed}"
              -P ${PROJECT_SOURCE_DIR}/cmake/CheckIncludes.cmake)
    set(below ${name})
  endforeach()
endfunction()

# moecheck_backend(NAME SOURCE...): the plug-in NAME.so, whose include path is the ABI header and its own folder.
function(moecheck_backend name)
  add_library(backend_${name} MODULE ${ARGN})
  target_link_libraries(backend_${name} PRIVATE moecheck_abi)
  target_include_directories(backend_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  set_target_properties(backend_${name} PROPERTIES
    OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR})
  install(TARGETS backend_${name} LIBRARY DESTINATION ${MOECHECK_PRIVATE_DIR})
  add_dependencies(moecheck_runtime backend_${name})
endfunction()
add_custom_target(moecheck_runtime)

# These are slow to compile or to run. They are built only as the target `slow_tests`, and their tests have
# the label `slow`.
set(MOECHECK_SLOW_TESTS case_line check checkpoint compatibility covering data_path diagnosis evidence files gate identify
                        inference kernel_habits layer_options model_config robustness runs selftest verdict_rates)
list(TRANSFORM MOECHECK_SLOW_TESTS APPEND _test)
add_custom_target(slow_tests)

# moecheck_tests(LIBRARY...): one GoogleTest program for each tests/*_test.cpp.
function(moecheck_tests)
  if(NOT MOECHECK_TESTS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS tests/*_test.cpp)
  foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE moecheck_testing ${ARGN})
    # Test bodies run once, so optimizing them costs more than it saves.
    target_compile_options(${name} PRIVATE -O0)
    if(CMAKE_UNITY_BUILD)
      target_precompile_headers(${name} REUSE_FROM moecheck_testing)
    endif()
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    set(label quick)
    if(name IN_LIST MOECHECK_SLOW_TESTS)
      set(label slow)
      set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
      add_dependencies(slow_tests ${name})
    endif()
    gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                         PROPERTIES TIMEOUT 600 LABELS ${label})
  endforeach()
endfunction()

# moecheck_benchmarks(LIBRARY...): one Google Benchmark program for each benchmarks/*_benchmark.cpp, which the target
# `all_benchmarks` builds.
add_custom_target(all_benchmarks)
function(moecheck_benchmarks)
  if(NOT MOECHECK_TESTS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS benchmarks/*_benchmark.cpp)
  foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    add_dependencies(all_benchmarks ${name})
    target_link_libraries(${name} PRIVATE benchmark::benchmark_main ${ARGN})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks)
  endforeach()
endfunction()

# moecheck_embed(TARGET FUNCTION FILE...): compiles text files in, so that the program needs no data folder.
# Defines `std::map<std::string, std::string_view> moecheck::FUNCTION()`, from file name to contents.
function(moecheck_embed target function)
  set(entries "")
  foreach(file ${ARGN})
    cmake_path(ABSOLUTE_PATH file)
    cmake_path(GET file FILENAME name)
    file(READ ${file} text)
    string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/embedded.cpp.in ${source} @ONLY)
  target_sources(${target} PRIVATE ${source})
endfunction()
