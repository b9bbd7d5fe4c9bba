// The MFMA instructions in use, and which lane holds which element. All compute D = A * B + C on 16 x 16
// results.
//
// CDNA3: ROCm/amd_matrix_instruction_calculator 2ef9189, `-a cdna3 -i INSTRUCTION --detail-instruction`.
// CDNA4: ROCm/composable_kernel. The scaled instruction: the register mappings in
// test/mx_mfma_op/mx_mfma_op.hpp at 03c6839. The others: `mfma_type` in xdlops_gemm.hpp at 03d3a48.
#pragma once

#include "kernels/numbers.h"

namespace hip_backend {

enum class Target : uint8_t { Gfx942, Gfx950 };

inline constexpr int kWaveLanes = 64;
inline constexpr int kSide = 16;        // rows of A, and columns of B
inline constexpr int kLaneResults = 4;  // elements of C or D in a lane
inline constexpr int kMicroBlock = 32;  // products under one e8m0 scale

// The row of A, or the column of B, C and D, to which all of a lane's elements belong.
ANYWHERE constexpr int line_of(int lane) { return lane % kSide; }
// The row of C or D.
ANYWHERE constexpr int result_row(int lane, int index) { return lane / kSide * kLaneResults + index; }
// The block of its line whose scale a lane supplies. For FP8 these are not the lane's own elements.
ANYWHERE constexpr int scale_block(int lane) { return lane / kSide; }

// A lane's part of A or B: runs of consecutive k, of 16 bytes at most.
template <Element kType, int kDepth>
struct FragmentMap {
  static constexpr Element kElement = kType;
  static constexpr int kBits = bits_of(kType);
  static constexpr int kCount = kDepth * kSide / kWaveLanes;
  static constexpr int kRun = smaller(kCount, 128 / kBits);
  using Registers = Words<kCount * kBits / 32>;

  ANYWHERE static constexpr int k_of(int lane, int index) {
    return (index / kRun * (kWaveLanes / kSide) + lane / kSide) * kRun + index % kRun;
  }
};

template <class T>
struct Results {
  T value[kLaneResults];
};

template <Element kType>
struct SumOf {
  using Type = float;
};
template <>
struct SumOf<Element::Int8> {
  using Type = int32_t;
};

template <Target kOf, Element kA, Element kB = kA>
struct Instruction {
  static constexpr Target kTarget = kOf;
  // v_mfma_scale_f32_16x16x128_f8f6f4
  static constexpr bool kScaled = kOf == Target::Gfx950 && (kA == Element::E4m3 || kA == Element::E2m1);
  static constexpr int kDepth = kScaled ? 128 : (kOf == Target::Gfx942 ? 256 : 512) / bits_of(kA);
  using A = FragmentMap<kA, kDepth>;
  using B = FragmentMap<kB, kDepth>;
  using Sums = Results<typename SumOf<kA>::Type>;

  // One lane's. Scales are e8m0 codes, and count only if kScaled.
  struct Operands {
    typename A::Registers a;
    typename B::Registers b;
    uint32_t a_scale;
    uint32_t b_scale;
  };
};

}  // namespace hip_backend
