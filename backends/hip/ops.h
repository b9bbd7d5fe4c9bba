// The ops of docs/ops.md. Each throws Unsupported for a case that it does not take.
#pragma once

#include "steps.h"

namespace hip_backend {

void add_layer(Queue& queue, const Weights& weights);
void add_quantize_op(Queue& queue);
void add_gemm_op(Queue& queue, const PackedMatrix& b);
void add_activation_op(Queue& queue);
void add_layout_op(Queue& queue);

// With commas.
std::string layer_stages(const Call& call);
// False under a dynamic per-tensor scale.
bool is_batch_invariant(const Call& call);

}  // namespace hip_backend
