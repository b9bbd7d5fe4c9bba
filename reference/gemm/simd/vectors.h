// The compiler's generic vectors, and the few operations for which it needs an intrinsic.
// Highway 1.0.3 does not suit: its conversion to int32 guards against overflow, which doubles the time of the
// truncating units, and it lacks products of bytes and the rounding of single instructions.
#pragma once

#include "reference/gemm/simd/prelude.h"

#if MOECHECK_SIMD_BYTES == 64
#define MOECHECK_X86(operation) _mm512_##operation
#elif MOECHECK_SIMD_BYTES == 32
#define MOECHECK_X86(operation) _mm256_##operation
#endif

namespace moecheck::MOECHECK_SIMD {

inline constexpr int kLanes = MOECHECK_SIMD_BYTES / 4;

using F32 = float __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using I32 = int32_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using U32 = uint32_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using I16 = int16_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using U16 = uint16_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using I8 = int8_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using U8 = uint8_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
// These hold half of the lanes.
using F64 = double __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using U64 = uint64_t __attribute__((vector_size(MOECHECK_SIMD_BYTES)));
using HalfF32 = float __attribute__((vector_size(MOECHECK_SIMD_BYTES / 2)));
// The type that integer intrinsics take.
using Raw = long long __attribute__((vector_size(MOECHECK_SIMD_BYTES)));

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kExponentBits = 0x7F800000;
inline constexpr int kFractionBits = 23;
inline constexpr int kBias = 127;

template <typename To, typename From>
inline To as(From vector) {
  return reinterpret_cast<To>(vector);
}

// The lanes of a stored vector from `first` on. Indexing this takes fewer registers than indexing the vector.
template <typename Vector>
inline auto lanes_from(const Vector& vector, size_t first) {
  return reinterpret_cast<const std::remove_cvref_t<decltype(vector[0])>*>(&vector) + first;
}

template <typename Vector>
inline Vector load(const void* unaligned) {
  Vector result;
  std::memcpy(&result, unaligned, sizeof result);
  return result;
}

// Combines all lanes, as a tree. `combine` takes vectors of any width, and scalars.
template <typename Vector, typename Combine>
inline auto fold_lanes(Vector vector, Combine combine) {
  using Lane = std::remove_cvref_t<decltype(vector[0])>;
  if constexpr (sizeof(Vector) == 2 * sizeof(Lane)) {
    return combine(Lane{vector[0]}, Lane{vector[1]});
  } else {
    using Half [[gnu::vector_size(sizeof(Vector) / 2)]] = Lane;
    const auto* bytes = reinterpret_cast<const std::byte*>(&vector);
    return fold_lanes(combine(load<Half>(bytes), load<Half>(bytes + sizeof(Half))), combine);
  }
}

inline F32 splat(float value) { return value - F32{}; }
inline F64 splat(double value) { return value - F64{}; }
inline U32 splat(uint32_t value) { return value - U32{}; }
// `exponent` must be that of a normal float.
constexpr uint32_t bits_of_power(int exponent) { return (exponent + kBias) << kFractionBits; }
constexpr float least_normal(const Format& format) {
  return std::bit_cast<float>(bits_of_power(format.min_exponent()));
}
inline F32 undecided() { return splat(std::numeric_limits<float>::quiet_NaN()); }

template <typename Vector>
inline Vector max(Vector x, Vector y) {
  return x > y ? x : y;
}
template <typename Vector>
inline Vector min(Vector x, Vector y) {
  return x < y ? x : y;
}

inline F32 magnitude(F32 x) { return as<F32>(as<U32>(x) & ~kSignBit); }
inline F32 with_sign(F32 positive, U32 source) { return as<F32>(as<U32>(positive) | (source & kSignBit)); }

// The largest power of two that is not above |x|; 0 for a subnormal.
inline F32 binade(F32 x) { return as<F32>(as<U32>(x) & kExponentBits); }
inline F64 binade(F64 x) { return as<F64>(as<U64>(x) & (uint64_t{0x7FF} << 52)); }
// 1 / x, for a power of two.
inline F64 reciprocal(F64 x) { return as<F64>((uint64_t{2046} << 52) - as<U64>(x)); }

// Toward zero.
inline F32 keep_fraction_bits(F32 x, int bits) {
  return as<F32>(as<U32>(x) & (~0U << (kFractionBits - bits)));
}
inline F64 keep_fraction_bits(F64 x, int bits) { return as<F64>(as<U64>(x) & (~uint64_t{0} << (52 - bits))); }

// Toward minus infinity: a negative number's magnitude goes up.
inline F64 keep_fraction_bits_down(F64 x, int bits) {
  const U64 carry = -(as<U64>(x) >> 63) >> (64 - 52 + bits);
  return keep_fraction_bits(as<F64>(as<U64>(x) + carry), bits);
}

// Toward zero. Integers are unsigned so that their sums may wrap.
inline U32 to_integer(F32 x) { return as<U32>(__builtin_convertvector(x, I32)); }
inline F32 to_float(U32 x) { return __builtin_convertvector(as<I32>(x), F32); }

template <typename Vector, typename Function>
inline Vector for_each_lane(Function lane_value) {
  Vector result;
  MOECHECK_UNROLL
  for (size_t i = 0; i < sizeof(Vector) / sizeof(result[0]); ++i) result[i] = lane_value(i);
  return result;
}

#ifdef MOECHECK_X86

// Stops the compiler from loading a vector again for each of its uses.
template <typename Vector>
inline Vector in_register(Vector x) {
  asm("" : "+v"(x));
  return x;
}

// Also keeps a long unrolled loop as it was written, which the compiler would reorder until it had to spill.
template <typename Vector>
inline Vector in_order(Vector x) {
  asm volatile("" : "+v"(x));
  return x;
}

inline F32 fma(F32 x, F32 y, F32 z) { return MOECHECK_X86(fmadd_ps)(x, y, z); }
// Fused or not: for where that cannot change the result.
inline F32 multiply_add(F32 x, F32 y, F32 z) { return fma(x, y, z); }
inline F64 multiply_add(F64 x, F64 y, F64 z) { return MOECHECK_X86(fmadd_pd)(x, y, z); }
inline F64 sqrt(F64 x) { return MOECHECK_X86(sqrt_pd)(x); }
inline F64 widen(HalfF32 x) { return MOECHECK_X86(cvtps_pd)(x); }
// Each lane holds two int16.
inline U32 dot_pairs(U32 x, U32 y) { return as<U32>(MOECHECK_X86(madd_epi16)(as<Raw>(x), as<Raw>(y))); }

#else

template <typename Vector>
inline Vector in_register(Vector x) {
  return x;
}
template <typename Vector>
inline Vector in_order(Vector x) {
  return x;
}

#ifdef __aarch64__

inline F32 fma(F32 x, F32 y, F32 z) { return vfmaq_f32(z, x, y); }
inline F32 multiply_add(F32 x, F32 y, F32 z) { return fma(x, y, z); }
inline F64 multiply_add(F64 x, F64 y, F64 z) { return vfmaq_f64(z, x, y); }
inline F64 sqrt(F64 x) { return vsqrtq_f64(x); }
inline F64 widen(HalfF32 x) { return vcvt_f64_f32(x); }
inline U32 dot_pairs(U32 x, U32 y) {
  const int32x4_t low = vmull_s16(vget_low_s16(as<I16>(x)), vget_low_s16(as<I16>(y)));
  return as<U32>(vpaddq_s32(low, vmull_high_s16(as<I16>(x), as<I16>(y))));
}

#else

inline F32 fma(F32 x, F32 y, F32 z) {
  return for_each_lane<F32>([&](size_t i) { return std::fma(x[i], y[i], z[i]); });
}
inline F32 multiply_add(F32 x, F32 y, F32 z) { return x * y + z; }
inline F64 multiply_add(F64 x, F64 y, F64 z) { return x * y + z; }
inline F64 sqrt(F64 x) { return F64{std::sqrt(x[0]), std::sqrt(x[1])}; }
inline F64 widen(HalfF32 x) { return __builtin_convertvector(x, F64); }
inline U32 dot_pairs(U32 x, U32 y) {
  const auto upper = [](U32 pairs) { return as<I32>(pairs) >> 16; };
  return as<U32>(upper(x) * upper(y) + upper(x << 16) * upper(y << 16));
}

#endif
#endif

#if MOECHECK_SIMD_BYTES == 64

inline HalfF32 half_of(F32 x, int half) {
  return half == 0 ? _mm512_castps512_ps256(x) : _mm512_extractf32x8_ps(x, 1);
}
inline F32 pick_lanes(F32 x, U32 lanes) { return _mm512_permutexvar_ps(as<Raw>(lanes), x); }
inline F32 join(HalfF32 low, HalfF32 high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
inline F64 trunc(F64 x) { return _mm512_roundscale_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC); }
inline F64 widen(U32 x, int half) {
  return _mm512_cvtepi32_pd(half == 0 ? _mm512_castsi512_si256(as<Raw>(x))
                                      : _mm512_extracti64x4_epi64(as<Raw>(x), 1));
}

#elif MOECHECK_SIMD_BYTES == 32

inline HalfF32 half_of(F32 x, int half) {
  return half == 0 ? _mm256_castps256_ps128(x) : _mm256_extractf128_ps(x, 1);
}
inline F32 pick_lanes(F32 x, U32 lanes) { return _mm256_permutevar8x32_ps(x, as<Raw>(lanes)); }
inline F32 join(HalfF32 low, HalfF32 high) { return _mm256_set_m128(high, low); }
inline F64 trunc(F64 x) { return _mm256_round_pd(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC); }
inline F64 widen(U32 x, int half) {
  return _mm256_cvtepi32_pd(half == 0 ? _mm256_castsi256_si128(as<Raw>(x))
                                      : _mm256_extracti128_si256(as<Raw>(x), 1));
}

#else

inline HalfF32 half_of(F32 x, int half) { return half == 0 ? HalfF32{x[0], x[1]} : HalfF32{x[2], x[3]}; }
inline F32 pick_lanes(F32 x, U32 lanes) { return F32{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]}; }
inline F32 join(HalfF32 low, HalfF32 high) { return F32{low[0], low[1], high[0], high[1]}; }
inline F64 trunc(F64 x) { return F64{std::trunc(x[0]), std::trunc(x[1])}; }
inline F64 widen(U32 x, int half) {
  return for_each_lane<F64>([&](int i) { return static_cast<double>(as<I32>(x)[2 * half + i]); });
}

#endif

// Bit i is the sign of lane i.
inline uint32_t sign_bits(I32 x) {
#if MOECHECK_SIMD_BYTES == 64
  return _mm512_movepi32_mask(as<Raw>(x));
#elif MOECHECK_SIMD_BYTES == 32
  return _mm256_movemask_ps(as<F32>(x));
#else
  return fold_lanes(as<U32>(x >> 31) & U32{1, 2, 4, 8}, [](auto a, auto b) { return a | b; });
#endif
}
// Whether a comparison holds in any lane.
inline bool any(I32 holds) { return sign_bits(holds) != 0; }

// The lower (0) or upper (1) half of the lanes, as doubles. For a vector in a register, half_of() is faster.
inline F64 widen(const F32& x, int half) {
  return widen(load<HalfF32>(reinterpret_cast<const HalfF32*>(&x) + half));
}

// One byte into each lane.
inline U32 load_bytes(const std::byte* bytes) {
#if MOECHECK_SIMD_BYTES == 64
  return as<U32>(_mm512_cvtepu8_epi32(load<__m128i>(bytes)));
#elif MOECHECK_SIMD_BYTES == 32
  return as<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
#else
  return for_each_lane<U32>([&](size_t i) { return std::to_integer<uint32_t>(bytes[i]); });
#endif
}

inline F64 widen_stored(const U32& x, int half) {
  [[maybe_unused]] const auto* lanes = reinterpret_cast<const HalfF32*>(&x) + half;
#if MOECHECK_SIMD_BYTES == 64
  return _mm512_cvtepi32_pd(load<__m256i>(lanes));
#elif MOECHECK_SIMD_BYTES == 32
  return _mm256_cvtepi32_pd(load<__m128i>(lanes));
#else
  return widen(x, half);
#endif
}

// Rounds to nearest even.
inline F32 narrow(F64 low, F64 high) {
  return join(__builtin_convertvector(low, HalfF32), __builtin_convertvector(high, HalfF32));
}

// Rounds to the nearest even value of a float format. Lanes near or past its largest value may be left
// undecided.
class Rounder {
 public:
  explicit Rounder(const Format& format)
      : active_(&format != &kF32),
        least_normal_(least_normal(format)),
        shift_(std::ldexp(1.0F, kFractionBits - format.mantissa_bits)),
        largest_(max_value(format)) {}

  F32 operator()(F32 x) const {
    if (!active_) return x;
    // The last bit of this number is the format's last bit at x.
    const F32 offset = max(binade(x), splat(least_normal_)) * shift_;
    const F32 rounded = (magnitude(x) + offset) - offset;
    return rounded <= largest_ ? with_sign(rounded, as<U32>(x)) : undecided();
  }

 private:
  bool active_;
  float least_normal_;
  float shift_;
  float largest_;
};

}  // namespace moecheck::MOECHECK_SIMD
