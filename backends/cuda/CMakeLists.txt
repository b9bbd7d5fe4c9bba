if(NOT MOECHECK_CUDA)
  return()
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc found: the cuda backend is not built")
    return()
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(STATUS "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.4: the cuda backend is not built")
  return()
endif()
find_package(CUDAToolkit REQUIRED)
include(targets.cmake)

# cuda_kernels(NAME CODES SOURCE...): each of CODES is PTX:CODE, such as compute_80:sm_90.
function(cuda_kernels name codes)
  add_library(${name} OBJECT ${ARGN})
  # CMake 3.25 does not know C++20 for CUDA.
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 17 UNITY_BUILD OFF CUDA_ARCHITECTURES OFF)
  list(TRANSFORM codes REPLACE "(.+):(.+)" "--generate-code=arch=\\1,code=\\2")
  target_compile_options(${name} PRIVATE ${codes})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE moecheck_abi)
  # The profile says where a product and a sum are fused, so nvcc may not choose.
  target_compile_options(${name} PRIVATE --fmad=false)
  target_link_libraries(backend_cuda PRIVATE ${name})
endfunction()

# Most of a small file's time goes into CUDA's headers, and CMake 3.25 has no unity build for CUDA.
function(join_sources output)
  list(TRANSFORM ARGN REPLACE "^.+$" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  string(JOIN "" includes ${includes})
  file(CONFIGURE OUTPUT ${output} CONTENT "@includes@" @ONLY)
endfunction()

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB hopper_sources CONFIGURE_DEPENDS kernels/hopper_*.cu)
list(FILTER hopper_sources EXCLUDE REGEX "/hopper_widened\\.cu$")
join_sources(hopper_kernels.cu ${hopper_sources})
file(GLOB small_sources CONFIGURE_DEPENDS kernels/*.cu)
list(FILTER small_sources EXCLUDE REGEX "/(hopper_[a-z0-9_]*|portable_gemm)\\.cu$")
join_sources(small_kernels.cu ${small_sources})

moecheck_backend(cuda ${host_sources})
target_link_libraries(backend_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(backend_cuda PRIVATE
  BACKEND_VERSION="${PROJECT_VERSION}" CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
set_target_properties(backend_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
cuda_kernels(cuda_hopper_kernels compute_90a:sm_90a
             kernels/hopper_widened.cu ${CMAKE_CURRENT_BINARY_DIR}/hopper_kernels.cu)
# Hopper can run the mma.sync kernel too, so what is checked there is the very PTX that the other devices get.
list(TRANSFORM cuda_targets PREPEND compute_80:sm_ OUTPUT_VARIABLE codes)
list(APPEND codes compute_80:compute_80)
cuda_kernels(cuda_portable_kernel "${codes}" kernels/portable_gemm.cu)
# On Hopper these overlap, and PTX for sm_80 has no instruction to wait with.
list(REMOVE_ITEM codes compute_80:sm_90)
cuda_kernels(cuda_small_kernels "${codes};compute_90:sm_90" ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)

if(MOECHECK_TESTS)
  set(kept ${CMAKE_CURRENT_BINARY_DIR}/kept)
  file(MAKE_DIRECTORY ${kept})
  target_compile_options(cuda_portable_kernel PRIVATE --keep --keep-dir=${kept})
  target_compile_options(cuda_small_kernels PRIVATE --keep --keep-dir=${kept})
  add_test(NAME CudaTargets.TakeThePortableKernels
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tests/check-targets ${CUDAToolkit_BIN_DIR}/ptxas ${kept} ${known_targets})

  add_library(cuda_activation_table STATIC EXCLUDE_FROM_ALL activation_table.cpp)
  target_include_directories(cuda_activation_table PUBLIC .)
  target_link_libraries(cuda_activation_table PUBLIC CUDA::toolkit)
  moecheck_tests(cuda_activation_table moecheck_reference)
endif()
