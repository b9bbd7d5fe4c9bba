// For loops that must run at vector speed, with the same bits on every instruction set.
#pragma once

#include <cstdint>

// Compiles a function once for each vector width; the loader picks one.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define MOECHECK_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define MOECHECK_VECTORIZED
#endif

// Put this before a loop whose arrays do not overlap.
#ifdef __clang__
#define MOECHECK_INDEPENDENT_ITERATIONS
#else
#define MOECHECK_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace moecheck {

inline constexpr int32_t kF32MagnitudeMask = 0x7FFFFFFF;
inline constexpr int32_t kF32InfinityBits = 0x7F800000;
inline constexpr int32_t kF32NanBits = 0x7FC00000;
inline constexpr int32_t kF32SmallestNormalBits = 0x00800000;

[[gnu::always_inline]] constexpr int32_t float_bits(float value) {
  return __builtin_bit_cast(int32_t, value);
}
[[gnu::always_inline]] constexpr float bits_float(int32_t bits) { return __builtin_bit_cast(float, bits); }

// `condition ? yes : no` by masks. A branch around a floating-point operation would stop the vectorizer.
[[gnu::always_inline]] constexpr int32_t blend(bool condition, int32_t yes, int32_t no) {
  const int32_t mask = -static_cast<int32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

}  // namespace moecheck
