#ifdef __x86_64__
#include "harness/verdicts/bound/product_job.h"
#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD avx512
#define MOECHECK_SIMD_BYTES 64

MOECHECK_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "harness/verdicts/bound/product_loops.h"
MOECHECK_END_TARGET

void moecheck::avx512::run_products(const ProductJob& job) { run_panels(job); }
#endif
