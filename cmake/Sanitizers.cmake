# AddressSanitizer and UndefinedBehaviorSanitizer on everything that is built. The `sanitize` preset sets it.
option(MOECHECK_SANITIZE "Build with ASan and UBSan, and build the fuzzer; needs Clang" OFF)
if(NOT MOECHECK_SANITIZE)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "MOECHECK_SANITIZE needs Clang, for libFuzzer: use `cmake --preset sanitize`")
endif()

add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
# The checks keep `omp simd` loops from being vectorized, which is no news.
add_compile_options(-Wno-pass-failed)
# Clang blames our calls of stable_sort for what libstdc++ 12 uses inside it.
add_compile_options(-Wno-deprecated-declarations)
add_link_options(-fsanitize=address,undefined)

# Optimizing instrumented code takes minutes, and pays only for the arithmetic.
function(moecheck_optimize_sanitized_arithmetic)
  foreach(target moecheck_reference backend_cpu product_baseline product_avx2 harness_verdicts_probe)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O1)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL moecheck_optimize_sanitized_arithmetic)
