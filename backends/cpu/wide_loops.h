#pragma once

// Has a function's loops also compiled for AVX2, which is chosen where the processor has it. The bits are the
// same.
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE_LOOPS __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_LOOPS
#endif
