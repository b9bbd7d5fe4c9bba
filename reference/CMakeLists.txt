moecheck_library(moecheck_reference core exchange formats functions gemm layer layouts ops quantize routing)
target_link_libraries(moecheck_reference PUBLIC fmt::fmt PRIVATE OpenMP::OpenMP_CXX)
include(gemm/kernels.cmake)
add_subdirectory(library)

if(MOECHECK_TESTS)
  find_library(MPFR_LIBRARY mpfr REQUIRED)
  find_library(GMP_LIBRARY gmp REQUIRED)
  add_test(NAME Library.ServesAnotherProjectOnceInstalled
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DCOMPILER=${CMAKE_CXX_COMPILER}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/tests/consumer/install_and_run.cmake)
endif()
moecheck_tests(moecheck_reference ${MPFR_LIBRARY} ${GMP_LIBRARY})
moecheck_benchmarks(moecheck_reference)
