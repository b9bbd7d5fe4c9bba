// Everything from outside that simd/ uses. A file includes this before it switches the instruction set, so
// that shared inline functions are compiled for the baseline CPU: the linker may pick any file's copy.
#pragma once

#ifdef __x86_64__
// GCC 12 reports the undefined vectors inside its own intrinsics (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "reference/core/parallel.h"
#include "reference/formats/codec.h"
#include "reference/functions/nvidia_functions.h"
#include "reference/gemm/scalar.h"
#include "reference/gemm/vectorized.h"

#define MOECHECK_PRAGMA(text) _Pragma(#text)
#define MOECHECK_UNROLL MOECHECK_PRAGMA(GCC unroll 16)

#ifdef __clang__
#define MOECHECK_BEGIN_TARGET(features) \
  MOECHECK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define MOECHECK_END_TARGET MOECHECK_PRAGMA(clang attribute pop)
#else
#define MOECHECK_BEGIN_TARGET(features) \
  MOECHECK_PRAGMA(GCC push_options) MOECHECK_PRAGMA(GCC target(features))
#define MOECHECK_END_TARGET MOECHECK_PRAGMA(GCC pop_options)
#endif
