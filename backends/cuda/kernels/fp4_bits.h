// How e2m1 codes are stored for widening to bf16, in 13 instructions for each 8 codes.
//
// A code whose sign is at bit 15, and whose other bits are at the bottom of the exponent, is the bf16 of its
// value / kFp4BitsFactor. A word's four pairs are woven so that each gets there by one or two shifts and
// masks. The factor is folded into the block's scale, so that one multiplication is left.
#pragma once

#include "kernels/grouped_gemm.h"

namespace cuda_backend {

inline constexpr float kFp4BitsFactor = 0x1p126F;
// NVFP4's scales reach 448, so they take only a part of the factor. The sums are multiplied by the rest,
// which is exact while no product is near the end of fp32's range. Where activations can be that small, the
// weights are multiplied instead.
inline constexpr float kNvfp4SumFactor = 0x1p8F;

__host__ __device__ constexpr bool has_fp4_bits(WeightCode code, Dtype dtype) {
  return dtype == Dtype::Bf16 && (code == WeightCode::Mxfp4 || code == WeightCode::Nvfp4);
}

// An MX scale is stored as a byte: the exponent of its product with the factor, which is at least 126. The
// smaller bytes stand for the scales that are too large for that, from 4 up, and for NaN. The largest scale
// has no byte; its codes are doubled instead.
inline constexpr float kFirstLargeMxScale = 4;
inline constexpr float kLargestMxScale = 0x1p126F;
inline constexpr uint32_t kMxNanByte = 125;
inline constexpr uint32_t kFirstLargeMxExponent = 129;

__host__ __device__ constexpr uint32_t mx_scale_byte(uint32_t exponent) {
  if (exponent == 255) return kMxNanByte;
  return exponent < kFirstLargeMxExponent ? exponent + 126 : exponent - kFirstLargeMxExponent;
}

// A word has the bytes of two rows, one in each half of `bytes`, for each of a step's two blocks.
__host__ __device__ constexpr uint32_t place_mx_scales(uint32_t bytes, int block) {
  return block == 0 ? bytes << 7 : bytes >> 1 | bytes << 31;
}

// The bytes as exponents of bf16. Unless a scale is large, that is its product with the factor.
__host__ __device__ constexpr uint32_t extract_mx_scales(uint32_t word, int block) {
  return (block == 0 ? word : word << 8 | word >> 24) & 0x7f807f80U;
}

// `codes` has one in the low bits of each half.
__host__ __device__ constexpr uint32_t place_fp4_pair(uint32_t codes, int index) {
  const uint32_t bits = (codes & 0x00080008U) << 12 | (codes & 0x00070007U) << 6;
  if (index == 0) return bits;
  if (index == 1) return bits >> 4;
  if (index == 2) return bits << 6 | bits >> 26;
  return (bits & 0x80c080c0U) >> 6 | (bits & 0x01000100U) << 2;
}

__host__ __device__ constexpr uint32_t extract_fp4_pair(uint32_t word, int index) {
  constexpr uint32_t kMask = 0x81c081c0U;
  if (index == 0) return word & kMask;
  if (index == 1) return word << 4 & kMask;
  if (index == 2) return (word >> 6 | word << 26) & kMask;
  return (word << 6 & 0x80c080c0U) | (word >> 2 & 0x01000100U);
}

constexpr bool fp4_pairs_come_back_alone() {
  for (uint32_t both = 0; both < 256; ++both) {
    const uint32_t codes = both % 16 | both / 16 << 16;
    for (int pairs = 0; pairs < 16; ++pairs) {
      const uint32_t wanted = pairs / 4 == pairs % 4 ? place_fp4_pair(codes, 0) : 0;
      if (extract_fp4_pair(place_fp4_pair(codes, pairs / 4), pairs % 4) != wanted) return false;
    }
  }
  return true;
}
static_assert(fp4_pairs_come_back_alone());

}  // namespace cuda_backend
