#include "harness/verdicts/bound/product_job.h"
#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD portable
#define MOECHECK_SIMD_BYTES 16

#include "harness/verdicts/bound/product_loops.h"

void moecheck::portable::run_products(const ProductJob& job) { run_panels(job); }
