set(MOECHECK_HIP auto CACHE STRING "The hip backend's platform: auto (amd, if ROCm is found), amd, nvidia or off")
set(MOECHECK_HIP_FLAGS "" CACHE STRING "More options for the compiler of the hip backend's kernels")

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
# Reading HIP's headers takes longer than most kernels do, so all are compiled as one file.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.hip)
list(TRANSFORM kernel_sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(JOIN includes "" includes)
set(all_kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp)
file(CONFIGURE OUTPUT ${all_kernels} CONTENT "@includes@" @ONLY)

if(MOECHECK_TESTS)
  include(emulator/emulator.cmake)
endif()

string(TOLOWER "${MOECHECK_HIP}" platform)
if(platform STREQUAL "off")
  return()
elseif(platform STREQUAL "nvidia")
  include(platform/nvidia.cmake)
elseif(platform MATCHES "^(auto|amd)$")
  include(platform/amd.cmake)
else()
  message(FATAL_ERROR "MOECHECK_HIP must be auto, amd, nvidia or off, not '${MOECHECK_HIP}'")
endif()
# The platform's file has set these: compile_kernels, platform_macro, hip_targets, hip_include_dir, hip_libraries.
if(NOT compile_kernels)
  return()
endif()

set(kernel_object ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
add_custom_command(OUTPUT ${kernel_object}
  COMMAND ${compile_kernels} -std=c++20 -O3 -D${platform_macro} -I${CMAKE_CURRENT_SOURCE_DIR}
          -MD -MF ${kernel_object}.d -c ${all_kernels} -o ${kernel_object}
  DEPENDS ${all_kernels} DEPFILE ${kernel_object}.d COMMENT "Building the hip backend's kernels for ${hip_targets}" VERBATIM)

moecheck_backend(hip ${host_sources} ${kernel_object})
target_include_directories(backend_hip SYSTEM PRIVATE ${hip_include_dir})
target_link_libraries(backend_hip PRIVATE ${hip_libraries} ${CMAKE_DL_LIBS})
target_compile_definitions(backend_hip PRIVATE
  ${platform_macro} BACKEND_NAME="hip" BACKEND_VERSION="${PROJECT_VERSION}" HIP_TARGETS="${hip_targets}")
set_target_properties(backend_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
