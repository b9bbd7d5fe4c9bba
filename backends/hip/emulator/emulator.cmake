# The backend on an emulated device, and the tests of its lane maps. Only ci/hip builds them.
add_library(hip_emulated MODULE EXCLUDE_FROM_ALL ${host_sources} ${all_kernels} emulator/blocks.cpp emulator/runtime.cpp)
target_include_directories(hip_emulated PRIVATE . emulator)
target_link_libraries(hip_emulated PRIVATE moecheck_abi boost_context ${CMAKE_DL_LIBS})
target_compile_definitions(hip_emulated PRIVATE
  BACKEND_NAME="hip-emulated" BACKEND_VERSION="${PROJECT_VERSION}" HIP_TARGETS="")
set_target_properties(hip_emulated PROPERTIES
  OUTPUT_NAME hip-emulated PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/plugins)
set_source_files_properties(${all_kernels} emulator/blocks.cpp emulator/runtime.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A device faults on a misaligned access and clamps a long shift, and a CPU would do neither.
set_source_files_properties(${all_kernels} PROPERTIES COMPILE_OPTIONS
  "-march=native;-fno-strict-aliasing;-Wno-unknown-pragmas;-fsanitize=alignment,shift-exponent;-fsanitize-undefined-trap-on-error")

add_executable(hip_lane_maps_test EXCLUDE_FROM_ALL tests/lane_maps_test.cpp)
target_include_directories(hip_lane_maps_test PRIVATE .)
target_link_libraries(hip_lane_maps_test PRIVATE GTest::gmock_main)
target_compile_options(hip_lane_maps_test PRIVATE -O0)
set_target_properties(hip_lane_maps_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
