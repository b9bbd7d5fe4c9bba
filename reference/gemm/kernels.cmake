# The vector kernels name their instruction set in the source (simd/prelude.h), so no file needs -m flags.
# The scalar twin scans every output for NaN, in a loop that only -O3 vectorizes.
set_property(SOURCE gemm/scalar.cpp APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# Each of these includes the same headers, for another instruction set.
set_property(SOURCE gemm/vectorized_avx512.cpp gemm/vectorized_avx2.cpp gemm/vectorized_portable.cpp
             PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
