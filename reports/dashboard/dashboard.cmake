# Chart.js is compiled in. cmake/Libraries.cmake has found it.
file(READ ${chart_js} library)
if(NOT library MATCHES "^[^(]*Chart\\.js v3\\.")
  message(FATAL_ERROR "${chart_js} is not Chart.js 3 (Debian: libjs-chart.js)")
endif()

# Its licence asks that the whole notice go with each copy, and the file's banner only names it.
cmake_path(GET chart_js PARENT_PATH folder)
find_file(licence NAMES copyright LICENSE.md PATHS ${folder}/../../doc/libjs-chart.js ${folder} ${folder}/..
          NO_DEFAULT_PATH NO_CACHE REQUIRED)
install(FILES ${licence} DESTINATION ${MOECHECK_LICENSES_DIR}/chart.js)
file(READ ${licence} notice)
string(REGEX MATCH "Permission is hereby granted.*SOFTWARE\\." notice "${notice}")
string(REGEX REPLACE "SOFTWARE\\..*" "SOFTWARE." notice "${notice}")
string(REPLACE "\n .\n" "\n\n" notice "${notice}")

set(copy ${CMAKE_CURRENT_BINARY_DIR}/chart.min.js)
file(CONFIGURE OUTPUT ${copy} CONTENT "@library@\n/* The MIT License:\n @notice@\n*/\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${chart_js})
file(GLOB page CONFIGURE_DEPENDS dashboard/page/*)
moecheck_embed(moecheck_reports embedded_page ${page} ${copy})
