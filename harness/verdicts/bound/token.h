// What the steps apart from the experts do to a token's row and to its errors.
#pragma once

#include "harness/verdicts/bound/routes.h"

namespace moecheck {

// What one route adds to one row of `out`.
struct Contribution {
  int64_t expert = 0;
  std::vector<float> values;
  int64_t local = 0;         // as in ExpertRoutes
  std::vector<float> moves;  // as in UncertainRows
  float code_error = 0;      // likewise
};

// All that legal kernels can write to some tokens' rows of `out`. With `unsummed`, each slot is a row.
struct Envelope {
  UncertainRows rows;
  std::vector<std::vector<Contribution>> contributions;  // to each row
};

void bound_token_steps(const BoundedLayer& layer, std::span<const TokenStep> steps, Envelope& envelope);

}  // namespace moecheck
