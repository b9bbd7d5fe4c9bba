// The grouped GEMM: each route's row of activations times its expert's weights.
#pragma once

#include "kernels/packing.h"
#include "kernels/routes.h"

namespace hip_backend {

inline constexpr int kFewTokens = kSide;
inline constexpr int kManyTokens = 4 * kSide;

// Any of them may be null.
struct GemmOutputs {
  uint16_t* values = nullptr;  // [routes, pitch], after the activation if there is one
  int pitch = 0;               // a multiple of 32
  // Stages, in fp32 and without padding.
  float* unweighted = nullptr;
  float* rounded = nullptr;
  float* activated = nullptr;
};

struct Gemm {
  Target target;
  Element dtype;
  Element operand;  // what the instruction takes the weights as; they are widened to it if need be
  PackedWeights weights;
  TokenMatrix tokens;
  int routes_per_row = 1;  // of `tokens`
  Routes routes;
  Schedule schedule;
  bool weigh_routed = false;
  bool weigh_shared = false;
  Activation activation;
  GemmOutputs outputs;
};

void launch(const Gemm& gemm, hipStream_t stream);

}  // namespace hip_backend
