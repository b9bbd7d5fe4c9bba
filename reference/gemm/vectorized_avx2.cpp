#ifdef __x86_64__
#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD avx2
#define MOECHECK_SIMD_BYTES 32

MOECHECK_BEGIN_TARGET("avx2,fma")
#include "reference/gemm/simd/driver.h"
MOECHECK_END_TARGET

void moecheck::avx2::multiply(const VectorJob& job) { run_job(job); }
#endif
