#include "reference/gemm/simd/prelude.h"

#define MOECHECK_SIMD portable
#define MOECHECK_SIMD_BYTES 16

#include "reference/gemm/simd/driver.h"

void moecheck::portable::multiply(const VectorJob& job) { run_job(job); }
