// The tensors that a router reads beside its logits, checked.
#pragma once

#include <algorithm>
#include <vector>

#include "reference/routing/router.h"

namespace moecheck {

// The rows that are not padding.
inline int64_t routed_tokens(const Router& router, int64_t tokens) {
  return std::min(tokens, router.valid_tokens.value_or(tokens));
}

// The problem's "bias", rounded to the router's bias_dtype; empty without one.
std::vector<float> selection_bias(const Router& router, const Problem& problem, int64_t experts);

// The problem's "expert_scale", which multiplies the weights; empty without one.
std::vector<float> expert_scales(const Problem& problem, int64_t experts);

// Returns top_k ids for each of the routed_tokens() under hash routing, and nothing if there is no "tid2eid".
std::optional<std::vector<int64_t>> hashed_ids(const Router& router, const Problem& problem, int64_t tokens,
                                               int64_t experts);

}  // namespace moecheck
