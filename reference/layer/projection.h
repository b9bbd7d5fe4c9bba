// One GEMM of a layer with its epilogue: scales, bias, router weight and rounding, in a profile's order.
#pragma once

#include <span>
#include <vector>

#include "reference/layer/profile.h"
#include "reference/layer/stream_k.h"

namespace moecheck {

struct Projection {
  GemmArithmetic gemm;
  std::vector<EpilogueStep> epilogue;
  const Format* dtype = &kBf16;
  bool round_result = false;
  bool round_bias = false;

  // Whether the router weight is applied by project(), and so before the rounding.
  bool takes_router_weight() const;
};

// [a.rows, b.rows]. `bias` and `router_weights` may be empty.
std::vector<float> project(const Projection& projection, Matrix a, Matrix b, std::span<const float> bias,
                           std::span<const float> router_weights, std::span<const CutTile> cut_tiles = {});

}  // namespace moecheck
