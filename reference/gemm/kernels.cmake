# The vector kernels name their instruction set in the source (simd/prelude.h), so no file needs -m flags.
# The scalar twin scans every output for NaN, in a loop that only -O3 vectorizes.
set_property(SOURCE gemm/scalar.cpp APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
