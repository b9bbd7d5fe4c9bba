# Sets known_targets, and cuda_targets: the GPUs that get the mma.sync kernel and the small ones as machine code.
# Any other compiles their PTX on first use, which needs a driver as new as the toolkit.
set(MOECHECK_CUDA_TARGETS auto CACHE STRING "GPUs to build machine code for: auto, all, or a list such as 90;120")

# A target's code also runs on its later minor versions, such as sm_89 and sm_121.
set(known_targets 80 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND known_targets 100 120)
endif()

set(cuda_targets ${MOECHECK_CUDA_TARGETS})
if(cuda_targets STREQUAL "auto")
  set(cuda_targets "")
  foreach(target ${known_targets})
    math(EXPR major "${target} / 10")
    if(CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "(^|;)${major}[0-9](-|;|$)")
      list(APPEND cuda_targets ${target})
    endif()
  endforeach()
  # Without a GPU, a build with tests is for this machine, and one without is for any.
  if(NOT cuda_targets AND NOT MOECHECK_TESTS)
    set(cuda_targets ${known_targets})
  endif()
elseif(cuda_targets STREQUAL "all")
  set(cuda_targets ${known_targets})
endif()

set(unknown_targets ${cuda_targets})
list(REMOVE_ITEM unknown_targets ${known_targets})
if(unknown_targets)
  list(JOIN known_targets ", " names)
  message(FATAL_ERROR "With nvcc ${CMAKE_CUDA_COMPILER_VERSION}, MOECHECK_CUDA_TARGETS takes auto, all, or some of "
                      "${names}; not '${unknown_targets}'")
endif()
