// Turns the packed codes of a widened tile into A fragments of D((code - zero) * scale).
//
// One step of a tile holds, for each of 128 threads, the codes of its four fragments in 16-byte words. The
// two codes of a register lie 16 bits apart. After them come the factors of each pair of rows g and g + 8.
// Widening takes most of a kernel's instructions, so e2m1 codes for bf16 have a layout of their own:
// fp4_bits.h.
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

// Calls visit(std::bool_constant<kVariant>) for widen_step(). Two codes have a second way to be widened, and
// a branch within each step would cost up to 5%.
template <WeightCode kCode, Dtype kDtype, class Visit>
__device__ __forceinline__ void with_widening(const PackedWeights& weights, Visit visit) {
  if constexpr (kCode == WeightCode::Byte || (kCode == WeightCode::Nvfp4 && has_fp4_bits(kCode, kDtype))) {
    if (kCode == WeightCode::Byte ? weights.integer : weights.restores_nvfp4) return visit(std::true_type{});
  }
  visit(std::false_type{});
}

template <WeightCode kCode, Dtype kDtype, bool kVariant>
__device__ __forceinline__ void widen_step(const uint8_t* tile, int thread,
                                           uint32_t (&fragments)[kStepInstructions][4]) {
  constexpr int kBits = code_bits(kCode);
  constexpr int kWordPairs = 16 / kBits;
  struct alignas(4 * step_factors(kCode)) Factors {
    uint32_t of_rows[step_factors(kCode)];
  };
  Packed words[kBits / 4];
#pragma unroll
  for (int i = 0; i < kBits / 4; ++i) words[i] = load_aligned(tile + (i * kWarpgroupSize + thread) * 16);
  const Factors factors = reinterpret_cast<const Factors*>(tile + tile_code_bytes(kCode))[thread / 4];
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int pair = 0; pair < 4 * kStepInstructions; ++pair) {
      const int index = kCode == WeightCode::Nvfp4 ? pair / 4 : pair / 8;
      visit(pair, fragments[pair / 4][pair % 4], row_factor_pair(factors.of_rows[index], pair % 2));
    }
  };

  for_each_pair([&](int pair, uint32_t& value, uint32_t /*scale*/) {
    const uint32_t word = words[pair / kWordPairs / 4].pairs[pair / kWordPairs % 4];
    const int position = pair % kWordPairs * kBits;
    if constexpr (has_fp4_bits(kCode, kDtype)) {
      value = extract_fp4_pair(word, pair % kWordPairs);
    } else if constexpr (kCode == WeightCode::Int4) {
      value = subtract_pairs(kDtype, biased_pair<kDtype, 15>(word >> position),
                             row_factor_pair(factors.of_rows[2 + pair / 8], pair % 2));
    } else if constexpr (kVariant) {
      value = int8_pair<kDtype>(word >> position);
    } else {
      value = decode_pair<kDtype, kBits>(word << (16 - kBits - position));
    }
  });
  if constexpr (kCode == WeightCode::Mxfp4 && has_fp4_bits(kCode, kDtype)) {
    if (__any_sync(0xffffffffU, ((factors.of_rows[0] | factors.of_rows[1]) & both_halves(0x8000)) != 0)) {
      for_each_pair([&](int /*pair*/, uint32_t& value, uint32_t scale) {
        const float rest = (scale & 0x8000) != 0 ? -kFp4BitsFactor : 1;
        value = multiply_pairs(kDtype, value, pack_pair(kDtype, rest, rest));
      });
    }
  }
  for_each_pair(
      [&](int /*pair*/, uint32_t& value, uint32_t scale) { value = multiply_pairs(kDtype, value, scale); });
  if constexpr (kCode == WeightCode::Nvfp4 && kVariant) {
    for_each_pair([&](int /*pair*/, uint32_t& value, uint32_t /*scale*/) {
      value = multiply_pairs(kDtype, value, pack_pair(kDtype, kNvfp4SumFactor, kNvfp4SumFactor));
    });
  }
}

}  // namespace cuda_backend
