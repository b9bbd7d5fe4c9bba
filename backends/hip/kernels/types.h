// What the arguments of several kernels have in common.
#pragma once

#include "kernels/numbers.h"
#include "platform/runtime.h"

namespace hip_backend {

// A matrix of bf16, fp16 or f32, at any alignment.
struct Rows {
  const void* data = nullptr;
  int64_t count = 0;
  int64_t pitch = 0;  // in elements
  int columns = 0;
  Element type = Element::F32;
};

// Route r is slot r % slots of token r / slots. A slot from top_k on is the shared expert's.
struct Routes {
  static constexpr int32_t kNoExpert = -2;
  static constexpr int32_t kOtherRank = -1;

  int count = 0;
  int slots = 1;
  int top_k = 1;
  int32_t* experts = nullptr;  // the index on this rank, or one of the above. Null: expert 0
  float* weights = nullptr;    // null: 1

  ANYWHERE bool is_shared(int route) const { return route % slots >= top_k; }
  ANYWHERE bool is_local(int route) const { return experts == nullptr || experts[route] >= 0; }
  // Stages have no rows for the shared expert.
  ANYWHERE int64_t stage_row(int route) const { return route / slots * top_k + route % slots; }
};

// As g has 16 bits, a table holds the correctly rounded f(g) for every input.
struct Activation {
  static constexpr int kTableSize = 1 << 16;

  const uint16_t* gate_table = nullptr;  // null: no activation
  const float* up_table = nullptr;       // null: the second factor is clamp(u, limit) + beta
  float limit = 0;
  float beta = 0;
  bool gated = false;

  // From codes of `dtype` to one.
  ANYWHERE uint32_t operator()(Element dtype, uint32_t gate, uint32_t up) const {
    if (!gated) return gate_table[gate];
    float factor = clamped(widen(dtype, up), -limit, limit);
    if (up_table != nullptr) {
      factor = up_table[up];
    } else if (beta != 0) {
      factor += beta;
    }
    return narrow(dtype, widen(dtype, gate_table[gate]) * factor);
  }
};

// The GEMM takes this many columns at a time, and all its operands are padded to whole steps with zeros.
inline constexpr int kStep = 128;

// The GEMM's activations: row-major, and already in the matrix instruction's format.
struct TokenMatrix {
  uint8_t* data = nullptr;
  int64_t pitch = 0;  // in bytes, a multiple of 16
  int steps = 0;
  Element element = Element::Bf16;
  float* row_scales = nullptr;
  uint32_t* step_scales = nullptr;  // [rows, steps]: one fp32, or four e8m0 codes
};

}  // namespace hip_backend
