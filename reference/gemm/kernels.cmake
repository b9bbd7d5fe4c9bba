# The inner loops. They name their instruction set in the source (see simd/prelude.h), so no file needs -m flags.
set_property(SOURCE gemm/scalar.cpp APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
