// The least work that a call must do: what its roofline floor is made of.
#pragma once

#include <string>
#include <vector>

#include "reference/ops/problem.h"

namespace moecheck {

struct Work {
  double flops = 0;       // of the matrix products alone
  double bytes = 0;       // inputs, outputs, and the weights of the experts in use, each once
  double link_bytes = 0;  // as in Measurement
  // The types that a device may multiply in, the narrowest first.
  std::vector<std::string> number_types;
};

// `outputs` may hold the backend's own routing.
Work count_work(const Problem& problem, const TensorMap& outputs);

}  // namespace moecheck
