#ifdef __x86_64__
#include "harness/verdicts/bound/product_job.h"
#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD avx2
#define MOECHECK_SIMD_BYTES 32

MOECHECK_BEGIN_TARGET("avx2,fma")
#include "harness/verdicts/bound/product_loops.h"
MOECHECK_END_TARGET

void moecheck::avx2::run_products(const ProductJob& job) { run_panels(job); }
#endif
