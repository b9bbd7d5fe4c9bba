# HIP's NVIDIA platform: HIP's headers over CUDA.
find_package(CUDAToolkit 12 REQUIRED)
find_path(MOECHECK_HIP_HEADERS hip/nvidia_detail/nvidia_hip_runtime.h REQUIRED
          HINTS ${ROCM_PATH} ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
separate_arguments(user_flags UNIX_COMMAND "${MOECHECK_HIP_FLAGS}")

set(hip_targets sm_90)
set(hip_include_dir ${MOECHECK_HIP_HEADERS})
# The profile says where a product and a sum are fused, so the compiler may not choose.
set(compile_kernels ${CUDAToolkit_NVCC_EXECUTABLE} -x cu -arch=${hip_targets} --fmad=false
                    -Xcompiler=-fPIC,-fvisibility=hidden ${user_flags})
if(NOT hip_include_dir IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND compile_kernels -isystem ${hip_include_dir})
endif()
set(platform_macro __HIP_PLATFORM_NVIDIA__)
set(hip_libraries CUDA::cudart_static)
