set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# confirm_kernels(NAME ARCHITECTURES SOURCE...)
function(confirm_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 17 UNITY_BUILD OFF CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
endfunction()
# Devices after Hopper compile the sm_90 PTX when they load it.
confirm_kernels(confirm_kernels "80-real;89-real;90" functions.cu mma.cu)
confirm_kernels(confirm_hopper_kernels 90a-real wgmma.cu)

add_executable(moecheck-confirm main.cpp cuda_device.cpp)
target_link_libraries(moecheck-confirm PRIVATE moecheck_confirm confirm_kernels confirm_hopper_kernels CUDA::cudart_static)
set_target_properties(moecheck-confirm PROPERTIES
  CUDA_RUNTIME_LIBRARY None RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR})
install(TARGETS moecheck-confirm RUNTIME DESTINATION ${MOECHECK_PRIVATE_DIR})
add_dependencies(moecheck_runtime moecheck-confirm)
