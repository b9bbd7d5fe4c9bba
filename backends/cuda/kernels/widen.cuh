// Turns the packed codes of a widened tile into A fragments of D((code - zero) * scale).
//
// One step of a tile holds, for each of 128 threads, the codes of its four fragments in 16-byte words. The
// two codes of a register lie 16 bits apart. After them come the factors of each pair of rows g and g + 8.
#pragma once

#include "kernels/grouped_gemm.h"
#include "kernels/numbers.cuh"

namespace cuda_backend {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kStepInstructions = 4;  // each takes 32 bytes of a token

// An integer below 16 in the low bits of this value's significand is added to it.
__device__ constexpr uint32_t integer_base(Dtype dtype) { return dtype == Dtype::Bf16 ? 0x4300 : 0x6400; }

__device__ constexpr uint32_t both_halves(uint32_t half) { return half * 0x10001U; }

template <Dtype kDtype>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (kDtype == Dtype::Bf16) {
    return bit_cast<uint32_t>(__hmul2_rn(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
  } else {
    return bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(a), bit_cast<__half2>(b)));
  }
}

template <Dtype kDtype>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  if constexpr (kDtype == Dtype::Bf16) {
    return bit_cast<uint32_t>(__hsub2_rn(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
  } else {
    return bit_cast<uint32_t>(__hsub2_rn(bit_cast<__half2>(a), bit_cast<__half2>(b)));
  }
}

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
  return multiply_pairs<kDtype>(moved, both_halves(kCorrection));
}

template <WeightCode kCode, Dtype kDtype>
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

#pragma unroll
  for (int pair = 0; pair < 4 * kStepInstructions; ++pair) {
    const int instruction = pair / 4;
    const auto factor = [&](int index) {
      return __byte_perm(factors.of_rows[index], 0, pair % 2 == 0 ? 0x1010 : 0x3232);
    };
    const uint32_t word = words[pair / kWordPairs / 4].pairs[pair / kWordPairs % 4];
    const int position = pair % kWordPairs * kBits;
    uint32_t value;
    if constexpr (kCode == WeightCode::Int4) {
      const uint32_t biased = (word >> position & both_halves(15)) | both_halves(integer_base(kDtype));
      value = subtract_pairs<kDtype>(biased, factor(2 + instruction / 2));
    } else {
      value = decode_pair<kDtype, kBits>(word << (16 - kBits - position));
    }
    fragments[instruction][pair % 4] =
        multiply_pairs<kDtype>(value, factor(kCode == WeightCode::Nvfp4 ? instruction : instruction / 2));
  }
}

}  // namespace cuda_backend
