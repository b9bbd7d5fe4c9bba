# The bound's loops run once for each value of each route. The compiler vectorizes their conditions and square
# roots only if it need not keep the floating-point flags and errno. No result changes.
target_compile_options(harness_verdicts_bound PRIVATE -fno-trapping-math -fno-math-errno
                       $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic --param=vect-epilogues-nomask=0>)
# Each of these includes the same headers, for another instruction set.
set_property(SOURCE verdicts/bound/product_loops_avx512.cpp verdicts/bound/product_loops_avx2.cpp
                    verdicts/bound/product_loops_portable.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(MOECHECK_SANITIZE)  # without optimization, they take a third of the time of the tests that reach them
  set_property(SOURCE verdicts/bound/product_loops_avx512.cpp verdicts/bound/product_loops_avx2.cpp
               PROPERTY COMPILE_OPTIONS -O1)
endif()
