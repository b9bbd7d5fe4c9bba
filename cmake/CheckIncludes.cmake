# Fails if a file in ROOT/FOLDER includes from a folder of ROOT that is not in ALLOWED.
cmake_minimum_required(VERSION 3.25)

cmake_path(GET ROOT FILENAME top)
file(GLOB files ${ROOT}/${FOLDER}/*.h ${ROOT}/${FOLDER}/*.cpp)
foreach(file ${files})
  file(STRINGS ${file} lines REGEX "^#include \"${top}/.*/")
  foreach(line ${lines})
    string(REGEX REPLACE "^#include \"${top}/(.*)/[^/]*$" "\\1" used ${line})
    if(NOT used IN_LIST ALLOWED)
      message(FATAL_ERROR "${file}: ${top}/${FOLDER} may not use ${top}/${used}, which lies above it")
    endif()
  endforeach()
endforeach()
