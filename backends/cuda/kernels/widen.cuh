// Turns the packed codes of a widened tile into A fragments of D((code - zero) * scale).
//
// One step of a tile holds, for each of 128 threads, the codes of its four fragments in 16-byte words. The
// two codes of a register lie 16 bits apart. A piece's factors follow the codes of both its steps, as
// [step][pair of rows g and g + 8][word], or as [word][pair of rows] if its steps share them. Widening takes
// most of a kernel's instructions, so e2m1 codes for bf16 have a layout of their own: fp4_bits.h.
#pragma once

#include <type_traits>

#include "kernels/fp4_bits.h"
#include "kernels/grouped_gemm.h"
#include "kernels/numbers.cuh"

namespace cuda_backend {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kStepInstructions = 4;  // each takes 32 bytes of a token

// An integer up to 128 in the low bits of this value's significand is added to it.
__device__ constexpr uint32_t integer_base(Dtype dtype) { return dtype == Dtype::Bf16 ? 0x4300 : 0x6400; }

__device__ constexpr uint32_t both_halves(uint32_t half) { return half * 0x10001U; }

// The e2m1 or e4m3 codes at the top of each half of `bits`, exactly. Moved to the bottom of D's exponent,
// subnormal codes are subnormal values, so one multiplication corrects the bias of all. NaN is not decoded.
template <Dtype kDtype, int kCodeBits>
__device__ __forceinline__ uint32_t decode_pair(uint32_t bits) {
  constexpr int kCodeExponent = kCodeBits / 2;
  constexpr int kExponent = kDtype == Dtype::Bf16 ? 8 : 5;
  constexpr int kShift = kExponent - kCodeExponent;
  constexpr uint32_t kMagnitude = ((1U << (kCodeBits - 1)) - 1) << (16 - kCodeBits - kShift);
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  constexpr int kCodeBias = (1 << (kCodeExponent - 1)) - 1;
  constexpr uint32_t kCorrection = (2 * kBias - kCodeBias) << (15 - kExponent);
  const uint32_t moved = (bits & both_halves(0x8000)) | (bits >> kShift & both_halves(kMagnitude));
  return multiply_pairs(kDtype, moved, both_halves(kCorrection));
}

// The bits kMask of each half, added to integer_base(). The compiler would take two instructions.
template <Dtype kDtype, uint32_t kMask>
__device__ __forceinline__ uint32_t biased_pair(uint32_t bits) {
  constexpr int kAndThenOr = (0xf0 & 0xcc) | 0xaa;
  uint32_t pair;
  asm("lop3.b32 %0, %1, %2, %3, %4;"
      : "=r"(pair)
      : "r"(bits), "n"(both_halves(kMask)), "n"(both_halves(integer_base(kDtype))), "n"(kAndThenOr));
  return pair;
}

// The int8 at the bottom of each half, exactly: its low seven bits, less 128 for its sign.
template <Dtype kDtype>
__device__ __forceinline__ uint32_t int8_pair(uint32_t bits) {
  return subtract_pairs(kDtype, biased_pair<kDtype, 0x7f>(bits), biased_pair<kDtype, 0x80>(bits));
}

// Both halves get that of row g, or of row g + 8.
__device__ __forceinline__ uint32_t row_factor_pair(uint32_t of_rows, int row) {
  const auto halves = bit_cast<__half2>(of_rows);
  return bit_cast<uint32_t>(row == 0 ? __low2half2(halves) : __high2half2(halves));
}

// A 4-bit integer whose top bit is the lowest of D's exponent is the D of its value times a tiny power of
// two. A scale below this can take the inverse of that, and then one FMA also subtracts the zero point 8.
inline constexpr float kFirstLargeInt4Scale = 0.5F;

// Whether the expert's codes are widened in their second way; a branch within each step would cost 10% or
// more. That of Mxfp4 takes large scales, and that of Int4 also zero points and short groups.
template <WeightCode kCode, Dtype kDtype>
__device__ __forceinline__ bool needs_variant(const PackedWeights& weights, int expert) {
  if (kCode == WeightCode::Byte) return weights.integer;
  if (kCode == WeightCode::Nvfp4) return weights.restores_nvfp4;
  if (kCode == WeightCode::Int4 && weights.factor_words > 1) return true;
  return may_have_large_scales(kCode, kDtype) && __ldg(weights.large_scales + expert) != 0;
}

// Calls visit(std::bool_constant<kVariant>) for StepCodes.
template <WeightCode kCode, Dtype kDtype, class Visit>
__device__ __forceinline__ void with_widening(bool variant, Visit visit) {
  if constexpr (kCode == WeightCode::Byte || kCode == WeightCode::Int4 || has_fp4_bits(kCode, kDtype)) {
    if (variant) return visit(std::true_type{});
  }

  visit(std::false_type{});
}

// What one thread has of one step of a tile.
template <WeightCode kCode, Dtype kDtype, bool kVariant>
class StepCodes {
 public:
  StepCodes() = default;

  // `codes` are those of the step, and `factors` those of its piece.
  __device__ __forceinline__ StepCodes(const PackedWeights& weights, const uint8_t* codes,
                                       const uint8_t* factors, int step, uint32_t thread) {
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) words_[i] = load_aligned(codes + (i * kWarpgroupSize + thread) * 16);
    if constexpr (kCode == WeightCode::Int4) {
      if (!kVariant || weights.factor_words < 2 * kFactorWords) {
        const uint32_t* shared = reinterpret_cast<const uint32_t*>(factors) + thread / 4;
        const uint32_t zero =
            weights.factor_words > 1 ? shared[kFactorWordBytes / 4] : both_halves(integer_base(kDtype) + 8);
        factors_ = {{*shared, *shared, zero, zero}};
        return;
      }
    }
    factors_ = reinterpret_cast<const Factors*>(factors)[step * (kTileRows / 2) + thread / 4];
  }

  // The fragments of the step's instructions kFirst and kFirst + 1, which are 32 columns.
  template <int kFirst>
  __device__ __forceinline__ void widen(uint32_t (*fragments)[4]) const {
    const RowFactors of_first = row_factors(kFirst);
    const RowFactors of_second = kCode == WeightCode::Nvfp4 ? row_factors(kFirst + 1) : of_first;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const RowFactors& factors = i < 4 ? of_first : of_second;
      fragments[i / 4][i % 4] = widen_pair(4 * kFirst + i, factors.scale[i % 2], factors.other[i % 2]);
    }
  }

 private:
  static constexpr int kBits = code_bits(kCode);
  static constexpr int kWordPairs = 16 / kBits;
  static constexpr int kFactorWords = most_factor_words(kCode, kDtype) / 2;
  static constexpr bool kHasScaleBytes = kCode == WeightCode::Mxfp4 && has_fp4_bits(kCode, kDtype);
  static constexpr int kFraction = kDtype == Dtype::Bf16 ? 7 : 10;

  struct alignas(4 * kFactorWords) Factors {
    uint32_t of_rows[kFactorWords];
  };

  __device__ __forceinline__ static constexpr uint32_t power_of_two(int exponent) {
    return both_halves((exponent + (kDtype == Dtype::Bf16 ? 127 : 15)) << kFraction);
  }

  // For rows g and g + 8, in both halves. What the other one is depends on the code.
  struct RowFactors {
    uint32_t scale[2];
    uint32_t other[2];
  };

  __device__ __forceinline__ RowFactors row_factors(int instruction) const {
    uint32_t scales = 0;
    uint32_t others = 0;
    if constexpr (kHasScaleBytes) {
      scales = extract_mx_scales(factors_.of_rows[0], instruction / 2);
    } else {
      scales = factors_.of_rows[kCode == WeightCode::Nvfp4 ? instruction : instruction / 2];
    }
    if constexpr (kHasScaleBytes && kVariant) {
      // A large scale is applied by itself, after the factor.
      const auto stored = bit_cast<__nv_bfloat162>(scales);
      const auto nan_byte = bit_cast<__nv_bfloat162>(both_halves(kMxNanByte << kFraction));
      const uint32_t large = __hle2_mask(stored, nan_byte);
      others = (large & power_of_two(126)) | (~large & power_of_two(0));
      scales = (scales + (large & both_halves(kFirstLargeMxExponent << kFraction))) |
               __heq2_mask(stored, nan_byte);
    } else if constexpr (kCode == WeightCode::Int4 && kVariant) {
      others = factors_.of_rows[2 + instruction / 2];
    } else if constexpr (kCode == WeightCode::Int4) {
      constexpr uint32_t kMinus = both_halves(0x8000);
      others = multiply_pairs(kDtype, scales, kMinus | power_of_two(3));
      scales = multiply_pairs(kDtype, others, kMinus | power_of_two(kDtype == Dtype::Bf16 ? 126 : 14));
    }
    return {{row_factor_pair(scales, 0), row_factor_pair(scales, 1)},
            {row_factor_pair(others, 0), row_factor_pair(others, 1)}};
  }

  __device__ __forceinline__ uint32_t widen_pair(int pair, uint32_t scale, uint32_t other) const {
    const uint32_t word = words_[pair / kWordPairs / 4].pairs[pair / kWordPairs % 4];
    const int position = pair % kWordPairs * kBits;
    uint32_t value = 0;
    if constexpr (kCode == WeightCode::Int4 && !kVariant) {
      constexpr int kPlace = kFraction - 3;
      value = position < kPlace ? word << (kPlace - position) : word >> (position - kPlace);
      return multiply_add_pairs(kDtype, value & both_halves(15 << kPlace), scale, other);
    } else if constexpr (kCode == WeightCode::Int4) {
      value = subtract_pairs(kDtype, biased_pair<kDtype, 15>(word >> position), other);
    } else if constexpr (has_fp4_bits(kCode, kDtype)) {
      value = extract_fp4_pair(word, pair % kWordPairs);
      if (kHasScaleBytes && kVariant) value = multiply_pairs(kDtype, value, other);
    } else if constexpr (kVariant) {
      value = int8_pair<kDtype>(word >> position);
    } else {
      value = decode_pair<kDtype, kBits>(word << (16 - kBits - position));
    }
    value = multiply_pairs(kDtype, value, scale);
    if (kCode == WeightCode::Nvfp4 && kVariant)
      value = multiply_pairs(kDtype, value, pack_pair(kDtype, kNvfp4SumFactor, kNvfp4SumFactor));
    return value;
  }

  Packed words_[kBits / 4];
  Factors factors_;
};

}  // namespace cuda_backend
