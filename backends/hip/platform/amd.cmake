# HIP's AMD platform, from the user's ROCm. CMake's own HIP language does not find Debian's files.
if(NOT ROCM_PATH)
  set(ROCM_PATH "$ENV{ROCM_PATH}")
endif()
if(NOT ROCM_PATH)
  set(ROCM_PATH /opt/rocm)
endif()
if(NOT EXISTS ${ROCM_PATH}/include/hip/hip_runtime.h)
  if(platform STREQUAL "amd")
    message(FATAL_ERROR "There is no ${ROCM_PATH}/include/hip/hip_runtime.h: set ROCM_PATH to your ROCm")
  endif()
  message(STATUS "No ROCm in ${ROCM_PATH}: the hip backend is not built")
  return()
endif()

# A distribution's ROCm uses one of the system's clangs, and hipconfig knows which.
execute_process(COMMAND ${ROCM_PATH}/bin/hipconfig --hipclangpath
                OUTPUT_VARIABLE clang_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_program(MOECHECK_HIP_COMPILER NAMES amdclang++ clang++ NO_DEFAULT_PATH
             PATHS ${clang_folder} ${ROCM_PATH} PATH_SUFFIXES lib/llvm/bin llvm/bin bin)
find_library(MOECHECK_HIP_RUNTIME amdhip64 HINTS ${ROCM_PATH} PATH_SUFFIXES lib lib64)
separate_arguments(user_flags UNIX_COMMAND "${MOECHECK_HIP_FLAGS}")

# Sets `compiler`, the `targets` that it knows, and the last `problem`. Older releases do not know gfx950.
function(probe_compiler path_option)
  # The profile says where a product and a sum are fused, so the compiler may not choose.
  set(compiler ${MOECHECK_HIP_COMPILER} -x hip ${path_option}=${ROCM_PATH} -fPIC -fvisibility=hidden
               -ffp-contract=off -fno-strict-aliasing ${user_flags})
  foreach(target gfx942 gfx950)
    execute_process(COMMAND ${compiler} --offload-arch=${target} "-###" -c /dev/null
                    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE output)
    string(REGEX MATCH "error: [^\n]*" problem "${output}")
    if(status EQUAL 0 AND NOT problem)
      list(APPEND targets ${target})
    endif()
  endforeach()
  return(PROPAGATE compiler targets problem)
endfunction()

set(targets "")
if(NOT MOECHECK_HIP_COMPILER)
  set(problem "it has no clang++; name one with MOECHECK_HIP_COMPILER")
elseif(NOT MOECHECK_HIP_RUNTIME)
  set(problem "it has no libamdhip64")
else()
  probe_compiler(--rocm-path)
  # That option hides device libraries that are kept with clang, as Debian's are.
  if(NOT targets)
    probe_compiler(--hip-path)
  endif()
endif()
if(NOT targets)
  if(platform STREQUAL "amd")
    message(FATAL_ERROR "The ROCm in ${ROCM_PATH} cannot build for gfx942 or gfx950: ${problem}")
  endif()
  message(WARNING "The hip backend is not built, as the ROCm in ${ROCM_PATH} cannot build it: ${problem}")
  return()
endif()

list(JOIN targets , hip_targets)
list(TRANSFORM targets PREPEND --offload-arch=)
set(compile_kernels ${compiler} ${targets})
set(platform_macro __HIP_PLATFORM_AMD__)
file(REAL_PATH ${ROCM_PATH}/include hip_include_dir)
# clang looks there last, so the kernels would get a distribution's HIP headers and the host code ROCm's.
if(NOT hip_include_dir IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  list(APPEND compile_kernels -isystem ${hip_include_dir})
endif()
set(hip_libraries ${MOECHECK_HIP_RUNTIME})
