// The ways in which kernels compute a GEMM.
#pragma once

#include "harness/identify/choices.h"

namespace moecheck {

// One GEMM of the layer, as far as it is known.
struct GemmSite {
  Scheme operands;
  int64_t depth = 0;
  GemmArithmetic current;
};

// The most plausible first. No two cut the depth alike under the same unit and scaling.
std::vector<GemmArithmetic> gemm_arithmetics(const SearchSpace& space, const GemmSite& site, Breadth breadth);

}  // namespace moecheck
