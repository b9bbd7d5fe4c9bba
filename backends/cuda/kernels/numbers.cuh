// Number formats, and vectors of eight values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/types.h"

namespace cuda_backend {

inline constexpr int kVector = 8;
inline constexpr float kE4m3Max = 448;
inline constexpr float kE2m1Max = 6;

// By value: from a reference to memory, the copy would be made byte by byte.
template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ __forceinline__ uint32_t pack_pair(Dtype dtype, float low, float high) {
  return dtype == Dtype::Bf16 ? bit_cast<uint32_t>(__floats2bfloat162_rn(low, high))
                              : bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

__device__ __forceinline__ uint32_t multiply_pairs(Dtype dtype, uint32_t a, uint32_t b) {
  if (dtype == Dtype::Bf16)
    return bit_cast<uint32_t>(__hmul2_rn(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(a), bit_cast<__half2>(b)));
}

__device__ __forceinline__ uint32_t subtract_pairs(Dtype dtype, uint32_t a, uint32_t b) {
  if (dtype == Dtype::Bf16)
    return bit_cast<uint32_t>(__hsub2_rn(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
  return bit_cast<uint32_t>(__hsub2_rn(bit_cast<__half2>(a), bit_cast<__half2>(b)));
}

// a * b + c, rounded once.
__device__ __forceinline__ uint32_t multiply_add_pairs(Dtype dtype, uint32_t a, uint32_t b, uint32_t c) {
  const auto fused = [&](auto type) {
    using Pair = decltype(type);
    return bit_cast<uint32_t>(__hfma2(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
  };
  return dtype == Dtype::Bf16 ? fused(__nv_bfloat162{}) : fused(__half2{});
}

__device__ __forceinline__ float2 unpack_pair(Dtype dtype, uint32_t pair) {
  if (dtype == Dtype::Bf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  return __half22float2(bit_cast<__half2>(pair));
}

__device__ __forceinline__ uint16_t narrow(Dtype dtype, float value) { return pack_pair(dtype, value, 0); }
__device__ __forceinline__ float widen(Dtype dtype, uint16_t bits) { return unpack_pair(dtype, bits).x; }

__device__ __forceinline__ float round_to(Dtype dtype, float value) {
  return dtype == Dtype::F32 ? value : widen(dtype, narrow(dtype, value));
}

// Eight 16-bit values.
struct alignas(16) Packed {
  uint32_t pairs[kVector / 2];

  __device__ __forceinline__ uint32_t operator[](int i) const {
    return i % 2 == 0 ? pairs[i / 2] & 0xffffU : pairs[i / 2] >> 16;
  }
};

struct Floats {
  float values[kVector];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

__device__ __forceinline__ Floats unpack(Dtype dtype, const Packed& packed) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) {
    const float2 pair = unpack_pair(dtype, packed.pairs[i]);
    floats[2 * i] = pair.x;
    floats[2 * i + 1] = pair.y;
  }
  return floats;
}

__device__ __forceinline__ Packed pack(Dtype dtype, const Floats& floats) {
  Packed packed;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) packed.pairs[i] = pack_pair(dtype, floats[2 * i], floats[2 * i + 1]);
  return packed;
}

// Zeros take the place of the rest.
__device__ __forceinline__ Packed first_values(Packed packed, int count) {
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) {
    if (2 * i + 1 >= count) packed.pairs[i] &= 2 * i < count ? 0xffffU : 0;
  }
  return packed;
}

__device__ __forceinline__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Packed) == 0;
}

__device__ __forceinline__ Packed load_aligned(const void* from) {
  return bit_cast<Packed>(*static_cast<const uint4*>(from));
}

__device__ __forceinline__ void store_aligned(void* to, const Packed& packed) {
  *static_cast<uint4*>(to) = bit_cast<uint4>(packed);
}

// To global memory, without a branch: the compiler would move the load of the value into it, and wait there.
__device__ __forceinline__ void store_if(bool wanted, void* to, const Packed& packed) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                   int{wanted}),
               "l"(to), "r"(packed.pairs[0]), "r"(packed.pairs[1]), "r"(packed.pairs[2]), "r"(packed.pairs[3])
               : "memory");
}

// From any address. Only `count` values exist there; the rest are zero.
__device__ __forceinline__ Packed load_packed(const uint16_t* from, int count) {
  if (count >= kVector && is_aligned(from)) return load_aligned(from);
  Packed packed{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) packed.pairs[i / 2] |= uint32_t{from[i]} << (i % 2 * 16);
  }
  return packed;
}

__device__ __forceinline__ Packed load_packed(const Rows& rows, int64_t row, int column) {
  return load_packed(static_cast<const uint16_t*>(rows.data) + row * rows.pitch + column,
                     rows.columns - column);
}

__device__ __forceinline__ Floats load_floats(const Rows& rows, int64_t row, int column) {
  if (rows.dtype != Dtype::F32) return unpack(rows.dtype, load_packed(rows, row, column));
  const float* from = static_cast<const float*>(rows.data) + row * rows.pitch + column;
  Floats floats;
#pragma unroll
  for (int i = 0; i < kVector; ++i) floats[i] = column + i < rows.columns ? from[i] : 0;
  return floats;
}

__device__ __forceinline__ void store_packed(uint16_t* to, const Packed& packed, int count) {
  if (count >= kVector && is_aligned(to)) return store_aligned(to, packed);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) to[i] = packed[i];
  }
}

// Rounds to nearest even, and saturates.
__device__ __forceinline__ uint32_t encode_e4m3(float low, float high = 0) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ float decode_e4m3(uint8_t code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}

// Ties go to the even code, and NaN to +6.
__device__ __forceinline__ uint32_t encode_e2m1(float value) {
  if (isnan(value)) return 7;
  const float a = fabsf(value);
  const uint32_t magnitude =
      (a > 0.25F) + (a >= 0.75F) + (a > 1.25F) + (a >= 1.75F) + (a > 2.5F) + (a >= 3.5F) + (a > 5.0F);
  return magnitude | (signbit(value) ? 8 : 0);
}

// The code's bits at the bottom of a float's exponent are its value times 2^-126.
__device__ __forceinline__ float decode_e2m1(uint32_t code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
}

__device__ __forceinline__ float decode_e8m0(uint32_t code) {
  if (code == 0) return 0x1p-127F;
  return code == 255 ? nanf("") : __uint_as_float(code << 23);
}

__device__ __forceinline__ float load_scale(const void* scales, int64_t index, ScaleCode code, Dtype dtype) {
  if (code == ScaleCode::F32) return static_cast<const float*>(scales)[index];
  if (code == ScaleCode::Dtype) return widen(dtype, static_cast<const uint16_t*>(scales)[index]);
  const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
  return code == ScaleCode::E8m0 ? decode_e8m0(byte) : decode_e4m3(byte);
}

}  // namespace cuda_backend
