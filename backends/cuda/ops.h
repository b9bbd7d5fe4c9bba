// The ops. Each refuses what it does not take, and adds its kernels to the queue.
#pragma once

#include "kernels/router.h"
#include "queue.h"
#include "weights.h"

namespace cuda_backend {

void add_layer(Queue& queue, const Weights& weights);
// The stages that add_layer() can write for this call, with commas.
std::string layer_stages(const Call& call);

// The op route, and the first step of a layer that is not given its routes. Of the result, only the ids and
// weights and their shape are set.
Routes add_router(Queue& queue);
// The same from the input `ids`, and from topk_weights if the call has them.
Routes given_routes(const Call& call, const std::string& ids);

void add_quantize(Queue& queue);
void add_gemm(Queue& queue, const PackedMatrix& b);
void add_activation(Queue& queue);

void add_experts(Queue& queue, const PackedExperts& experts);
void add_align(Queue& queue);
void add_activation_quantize(Queue& queue);
void add_combine(Queue& queue);

}  // namespace cuda_backend
