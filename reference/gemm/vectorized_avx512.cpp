#ifdef __x86_64__
#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD avx512
#define MOECHECK_SIMD_BYTES 64

MOECHECK_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "reference/gemm/simd/driver.h"
MOECHECK_END_TARGET

void moecheck::avx512::multiply(const VectorJob& job) { run_job(job); }
#endif
