// The ops. Each refuses what it does not take, and adds its kernels to the queue.
#pragma once

#include "kernels/router.h"
#include "queue.h"
#include "weights.h"

namespace cuda_backend {

void add_layer(Queue& queue, const Weights& weights);
// The stages that add_layer() can write for this call, with commas.
std::string layer_stages(const Call& call);
// False when a dynamic per-tensor scale makes a token's result depend on the others.
bool is_batch_invariant(const Call& call);

// The op route, and the first step of a layer that is not given its routes. Returns its last kernel.
ChooseExperts add_router(Queue& queue);

void add_quantize(Queue& queue);
void add_gemm(Queue& queue, const PackedMatrix& b);
void add_activation(Queue& queue);

}  // namespace cuda_backend
