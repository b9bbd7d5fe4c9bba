// The matrix instruction on AMD's matrix cores. lanewise.h has the same interface for any other device.
#pragma once

#include "kernels/block.h"
#include "kernels/lane_maps.h"

namespace hip_backend {

// The host's pass compiles every kernel, and each device's pass only its own.
DEVICE constexpr bool is_compiled_for([[maybe_unused]] Target target) {
#if defined(__gfx942__)
  return target == Target::Gfx942;
#elif defined(__gfx950__)
  return target == Target::Gfx950;
#else
  return false;
#endif
}

struct WaveExchange {};

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// FP4 takes the first four of the scaled instruction's eight registers.
template <int kCount>
DEVICE Vector<int, 8> eight_registers(const Words<kCount>& words) {
  Vector<int, 8> registers{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) registers[i] = static_cast<int>(words.word[i]);
  return registers;
}

template <class Mfma, class Sums>
DEVICE Sums issue([[maybe_unused]] const typename Mfma::Operands& in, Sums c) {
  [[maybe_unused]] constexpr Element kA = Mfma::A::kElement;
#if defined(__gfx942__)
  if constexpr (kA == Element::Bf16) {
    using Shorts = Vector<short, 4>;
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as<Shorts>(in.a), as<Shorts>(in.b), c, 0, 0, 0);
  } else if constexpr (kA == Element::Fp16) {
    using Halves = Vector<_Float16, 4>;
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(as<Halves>(in.a), as<Halves>(in.b), c, 0, 0, 0);
  } else if constexpr (kA == Element::Int8) {
    c = __builtin_amdgcn_mfma_i32_16x16x32_i8(as<long>(in.a), as<long>(in.b), c, 0, 0, 0);
  } else {
    static_assert(kA == Element::E4m3Fnuz, "gfx942 has no other FP8");
    c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(as<long>(in.a), as<long>(in.b), c, 0, 0, 0);
  }
#elif defined(__gfx950__)
  if constexpr (kA == Element::Bf16) {
    using Halves = Vector<__bf16, 8>;
    c = __builtin_amdgcn_mfma_f32_16x16x32_bf16(as<Halves>(in.a), as<Halves>(in.b), c, 0, 0, 0);
  } else if constexpr (kA == Element::Fp16) {
    using Halves = Vector<_Float16, 8>;
    c = __builtin_amdgcn_mfma_f32_16x16x32_f16(as<Halves>(in.a), as<Halves>(in.b), c, 0, 0, 0);
  } else if constexpr (kA == Element::Int8) {
    using Ints = Vector<int, 4>;
    c = __builtin_amdgcn_mfma_i32_16x16x64_i8(as<Ints>(in.a), as<Ints>(in.b), c, 0, 0, 0);
  } else {
    static_assert(Mfma::kScaled, "gfx950 has no e4m3fnuz");
    // The fields cbsz and blgp name the formats: 0 is e4m3, and 4 is e2m1. Each scale is byte 0 of its
    // register.
    constexpr int kAFormat = kA == Element::E2m1 ? 4 : 0;
    constexpr int kBFormat = Mfma::B::kElement == Element::E2m1 ? 4 : 0;
    c = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(eight_registers(in.a), eight_registers(in.b), c,
                                                         kAFormat, kBFormat, 0, in.a_scale, 0, in.b_scale);
  }
#endif
  return c;
}

// The whole block calls it. Only the first `used_columns` of the result need be right.
template <class Mfma>
DEVICE typename Mfma::Sums multiply(const typename Mfma::Operands& operands, typename Mfma::Sums c,
                                    int /*used_columns*/, WaveExchange& /*exchange*/) {
  using Sums = Vector<typename SumOf<Mfma::A::kElement>::Type, kLaneResults>;
  return as<typename Mfma::Sums>(issue<Mfma>(operands, as<Sums>(c)));
}

}  // namespace hip_backend
