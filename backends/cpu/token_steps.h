// What happens to a token's row apart from the experts.
#pragma once

#include "call.h"
#include "router.h"

namespace cpu_backend {

float routed_scale(const Call& call);

// Whether a shared expert is added after finish_routed(), and not before.
bool adds_shared_last(const Call& call);

// What the routed experts take.
Rows routed_inputs(const Call& call);

// Turns the routed experts' sum into its part of `out`.
Rows finish_routed(const Call& call, Rows sums);

// Each slot that names a zero expert adds x times its weight, on the first tensor-parallel rank.
void add_zero_experts(const Call& call, const Choices& choices, Rows& sums);

void add_rows(const Rows& terms, Rows& sums);

}  // namespace cpu_backend
