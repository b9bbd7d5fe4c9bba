// The tensors that route a case's tokens.
#pragma once

#include "cases/generate/recipe.h"

namespace moecheck {

// Adds what the line's `route` needs to `problem`. With route=router that includes x, whose rows are redrawn
// until their choice of experts is clear.
void add_routing(const CaseLine& line, Problem& problem);

// Logits on which the router's weights are exact: `high_count` of the chosen experts get `high`.
struct ExactLogits {
  float high = 0;
  float low = 0;
  float unchosen = 0;
  int64_t high_count = 0;
  float low_score = 0;
  std::vector<float> weights;  // those that come out
};
// Returns nothing if this router has none.
std::optional<ExactLogits> exact_logits(const Router& router);

}  // namespace moecheck
