#pragma once

// Which tensors a layer takes, and of what types and shapes.

#include "reference/ops/problem.h"

namespace moecheck {

// `params`, with the sizes that they leave out read from the tensors.
Params with_sizes_from_tensors(Params params, const Problem& tensors);
// Fills in the sizes that the experts' weights give, which need no input.
Params with_sizes_from_experts(Params params, const Problem& tensors);

// Refuses tensors that are missing, unknown or of the wrong type or shape.
void check_layer_tensors(const Problem& problem);

class TypeChecker;
// Ticks off the tensors that a router reads, x excepted.
void check_router_tensors(TypeChecker& checker, const Problem& problem, int64_t tokens, int64_t experts,
                          int64_t top_k, int64_t hidden);

}  // namespace moecheck
