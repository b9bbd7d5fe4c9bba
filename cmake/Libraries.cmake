# The libraries that the product needs. One that is not installed is downloaded from its makers, and linked statically.
# Their own CMake files are not run: several are too old for CMake 4, and all would install things beside moecheck.
include(Download)

find_package(OpenMP REQUIRED COMPONENTS CXX)
if(NOT MOECHECK_DOWNLOAD STREQUAL "all")
  find_package(Eigen3 QUIET NO_MODULE)  # asking for 3.4 would refuse Eigen 5
  find_package(fmt 9 QUIET)
  find_package(nlohmann_json 3.11 QUIET)
  find_package(CLI11 2 QUIET)
  find_package(rapidcheck QUIET)
  find_package(benchmark 1.7 QUIET)
  find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  find_path(RAPIDJSON_INCLUDE_DIR rapidjson/reader.h)
  find_path(PCRE2_INCLUDE_DIR pcre2.h)
  find_library(PCRE2_LIBRARY pcre2-8)
else()
  # The cache may remember them from an earlier setting.
  foreach(variable DLPACK_INCLUDE_DIR XXHASH_INCLUDE_DIR RAPIDJSON_INCLUDE_DIR PCRE2_LIBRARY)
    set(${variable} "")
  endforeach()
endif()

function(moecheck_downloaded_headers name include)
  if(NOT TARGET ${name})  # an Eigen that is too old has defined its own
    add_library(${name} INTERFACE IMPORTED)
  endif()
  set_target_properties(${name} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES ${include})
endfunction()

function(moecheck_downloaded_library name include)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${name} SYSTEM PUBLIC ${include})
  target_compile_options(${name} PRIVATE -w)
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
endfunction()

if(NOT Eigen3_VERSION VERSION_GREATER_EQUAL 3.4)
  moecheck_download(eigen 3.4.0 DEBIAN libeigen3-dev
    URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.bz2
    FILES Eigen/Core Eigen/src/Core/*.h Eigen/src/plugins/*.h
    LICENSES COPYING.README COPYING.MPL2 COPYING.BSD COPYING.APACHE
    SHA256 e2c91edae2f5d6bd3770b36c4a9e9a57efa1c3aca13c0244c78db86e743fb060)
  moecheck_downloaded_headers(Eigen3::Eigen ${source})
endif()

if(NOT TARGET fmt::fmt)
  moecheck_download(fmt 9.1.0 DEBIAN libfmt-dev
    URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
    FILES include/fmt/*.h src/format.cc src/os.cc LICENSES LICENSE.rst
    SHA256 6ba21a3d6952ae5e35fafae42a5f6a870632c3e64b46fe7a3c21f96eed2ccfd7)
  moecheck_downloaded_library(fmt ${source}/include ${source}/src/format.cc ${source}/src/os.cc)
  add_library(fmt::fmt ALIAS fmt)
endif()

if(NOT TARGET nlohmann_json::nlohmann_json)
  moecheck_download(nlohmann-json 3.11.2 DEBIAN nlohmann-json3-dev
    URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
    FILES single_include/nlohmann/*.hpp LICENSES LICENSE.MIT
    SHA256 24e9f8ab8384f14816229c5d8f2f04923e0f8633e68d28ff9253713cf0ea6657)
  moecheck_downloaded_headers(nlohmann_json::nlohmann_json ${source}/single_include)
endif()

if(NOT TARGET CLI11::CLI11)
  moecheck_download(cli11 2.1.2 DEBIAN libcli11-dev
    URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
    FILES include/CLI/*.hpp LICENSES LICENSE
    SHA256 f57ee8357ff34e026aa0a2bc970ec26c7972512867fd2f12fab7967061610441)
  moecheck_downloaded_headers(CLI11::CLI11 ${source}/include)
endif()

if(NOT DLPACK_INCLUDE_DIR)
  moecheck_download(dlpack 1.0 DEBIAN libdlpack-dev
    URL https://github.com/dmlc/dlpack/archive/refs/tags/v1.0.tar.gz
    FILES include/dlpack/dlpack.h LICENSES LICENSE
    SHA256 b2240eea1461c76fe346975a53a00bf765f7b56a0fffbfb382de4e96045d1fb9)
  set(DLPACK_INCLUDE_DIR ${source}/include)
endif()

if(NOT XXHASH_INCLUDE_DIR)
  moecheck_download(xxhash 0.8.1 DEBIAN libxxhash-dev
    URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.1.tar.gz
    FILES xxhash.h LICENSES LICENSE
    SHA256 794287edf57d39dd34aa3205821763bae14b1394af2535902da67dc34d617535)
  set(XXHASH_INCLUDE_DIR ${source})
endif()

if(NOT RAPIDJSON_INCLUDE_DIR)
  moecheck_download(rapidjson 1.1.0 DEBIAN rapidjson-dev
    URL https://github.com/Tencent/rapidjson/archive/refs/tags/v1.1.0.tar.gz
    FILES include/rapidjson/*.h LICENSES license.txt
    SHA256 fa5f3a648d200e55bd67b6a6ebc80537a49ddae2b5e553d7a028991bdad1d0c6)
  set(RAPIDJSON_INCLUDE_DIR ${source}/include)
endif()

if(NOT TARGET rapidcheck)
  moecheck_download(rapidcheck a5724ea DEBIAN librapidcheck-dev
    URL https://github.com/emil-e/rapidcheck/archive/a5724ea5b0b00147109b0605c377f1e54c353ba2.tar.gz
    FILES include/*.h include/*.hpp src/*.h src/*.cpp extras/gtest/include/*.h LICENSES LICENSE.md
    SHA256 78efbcaf4a04841e520805b8cf1bc6836d80cc9b3734f82de0a79a6742837740)
  file(GLOB_RECURSE sources ${source}/src/*.cpp)
  moecheck_downloaded_library(rapidcheck ${source}/include ${sources})
  set_target_properties(rapidcheck PROPERTIES UNITY_BUILD ON)
  moecheck_downloaded_headers(rapidcheck_gtest ${source}/extras/gtest/include)
endif()

if(NOT PCRE2_INCLUDE_DIR OR NOT PCRE2_LIBRARY)
  moecheck_download(pcre2 10.46 DEBIAN libpcre2-dev
    URL https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.46/pcre2-10.46.tar.gz
    FILES src/pcre2_*.c src/pcre2_*.h src/*.h.generic src/pcre2_chartables.c.dist LICENSES LICENCE.md
    SHA256 8ab8135575e7a1070495e88421e94cb66f907619d0119aab36aefb47aef689fc)
  # As its NON-AUTOTOOLS-BUILD prescribes.
  set(PCRE2_INCLUDE_DIR ${source}-configured)
  configure_file(${source}/src/config.h.generic ${PCRE2_INCLUDE_DIR}/private/config.h COPYONLY)
  configure_file(${source}/src/pcre2.h.generic ${PCRE2_INCLUDE_DIR}/pcre2.h COPYONLY)
  configure_file(${source}/src/pcre2_chartables.c.dist ${PCRE2_INCLUDE_DIR}/private/pcre2_chartables.c COPYONLY)
  file(GLOB sources ${source}/src/*.c)
  list(FILTER sources EXCLUDE REGEX "_(dftables|fuzzsupport|jit_match|jit_misc|jit_test|printint|ucptables)\\.c$")
  set(PCRE2_LIBRARY pcre2)
  moecheck_downloaded_library(pcre2 ${PCRE2_INCLUDE_DIR} ${sources} ${PCRE2_INCLUDE_DIR}/private/pcre2_chartables.c)
  target_include_directories(pcre2 PRIVATE ${PCRE2_INCLUDE_DIR}/private ${source}/src)
  target_compile_definitions(pcre2 PUBLIC PCRE2_STATIC
    PRIVATE HAVE_CONFIG_H HAVE_MEMMOVE PCRE2_CODE_UNIT_WIDTH=8 SUPPORT_PCRE2_8 SUPPORT_UNICODE)
endif()

if(NOT TARGET benchmark::benchmark)
  moecheck_download(benchmark 1.7.1 DEBIAN libbenchmark-dev
    URL https://github.com/google/benchmark/archive/refs/tags/v1.7.1.tar.gz
    FILES include/benchmark/*.h src/*.h src/*.cc LICENSES LICENSE
    SHA256 f0c00bba8f75f678161a302fe73e9a89ef55db14ab7df86c5f0ac0c1f31d05af)
  find_package(Threads REQUIRED)
  file(GLOB sources ${source}/src/*.cc)
  list(REMOVE_ITEM sources ${source}/src/benchmark_main.cc)
  moecheck_downloaded_library(benchmark ${source}/include ${sources})
  target_compile_definitions(benchmark PUBLIC BENCHMARK_STATIC_DEFINE PRIVATE HAVE_POSIX_REGEX HAVE_STEADY_CLOCK)
  target_link_libraries(benchmark PRIVATE Threads::Threads)
  moecheck_downloaded_library(benchmark_main ${source}/include ${source}/src/benchmark_main.cc)
  target_link_libraries(benchmark_main PUBLIC benchmark)
  add_library(benchmark::benchmark ALIAS benchmark)
  add_library(benchmark::benchmark_main ALIAS benchmark_main)
endif()

function(moecheck_is_chart_js_3 result file)
  file(READ ${file} banner LIMIT 200)
  if(NOT banner MATCHES "Chart\\.js v3\\.")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets `chart_js` to the file that reports/dashboard compiles in. One that the user names is always taken.
if(NOT MOECHECK_DOWNLOAD STREQUAL "all")
  find_file(MOECHECK_CHART_JS chart.min.js PATHS /usr/share /usr/local/share VALIDATOR moecheck_is_chart_js_3
            PATH_SUFFIXES javascript/chart.js nodejs/chart.js/dist DOC "chart.min.js of Chart.js 3")
endif()
set(chart_js ${MOECHECK_CHART_JS})
if(NOT chart_js)
  moecheck_download(chart.js 3.9.1 DEBIAN libjs-chart.js
    URL https://github.com/chartjs/Chart.js/releases/download/v3.9.1/chart.js-3.9.1.tgz
    FILES dist/chart.min.js LICENSES LICENSE.md
    SHA256 739dbc0452dbf6b342eed2f1d960ba6e11f87b9b09118151d3dc85825bfde6d7)
  set(chart_js ${source}/dist/chart.min.js)
endif()
