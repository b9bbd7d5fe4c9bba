// Sums over a token's routes, in fp32 and in slot order.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// The routes' weighted rows, then the zero experts, times routed_scale, plus the shared expert's row.
struct Combine {
  Rows routed;                       // aligned, with a pitch that is a multiple of 8
  const uint16_t* shared = nullptr;  // with that pitch
  Routes routes;
  uint16_t* out = nullptr;
  float routed_scale = 1;
  int zero_experts = 0;  // so many ids after the routed experts' add x, times their weight
  Rows x;
};
void launch(const Combine& args, const Stream& stream);

// The op combine. The routes' ids name rows of y, whose products with the weights are fused into the sum.
struct CombineRows {
  Rows y;
  Routes routes;
  uint16_t* out = nullptr;
};
void launch(const CombineRows& args, const Stream& stream);

}  // namespace cuda_backend
