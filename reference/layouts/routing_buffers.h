// The forms in which kernels take a routing decision. `ids` and `weights` are [T, K]; results are I32 or F32.
#pragma once

#include "reference/core/tensor.h"

namespace moecheck {

struct RouteTensors {
  Tensor ids;
  Tensor weights;
};

enum class TopkPacking : uint8_t {
  Masked,  // FlashInfer's runner
  Sglang,  // a negative weight overwrites the id with -1, and id -1 becomes expert 0 with weight 0
};

// The id in the high 16 bits, and the weight as bf16 in the low ones.
Tensor pack_topk(const RouteTensors& routes, TopkPacking packing);
// What the kernel reads from that.
RouteTensors unpack_topk(const Tensor& packed);

// Routes by ascending expert, then in their own order, with each expert padded to whole blocks.
struct SortedRoutes {
  Tensor ids;            // only the valid length
  Tensor weights;        // AITER only
  Tensor block_experts;  // the local expert of each block, or -1
  int64_t capacity = 0;  // the length that upstream allocates for `ids`
};

// vLLM's moe_align_block_size. An entry is t * K + k, or T * K for padding. `expert_map` may be absent.
SortedRoutes vllm_align_routes(const Tensor& ids, int64_t experts, int64_t block, const Tensor& expert_map);
// SGLang's. Its ids are local already, and those of -1 come first.
SortedRoutes sglang_align_routes(const Tensor& ids, int64_t experts, int64_t block);
// The inverse of both: the [T, K] local ids.
Tensor unalign_routes(const SortedRoutes& sorted, int64_t tokens, int64_t top_k);

// AITER's moe_sorting. An entry is k << 24 | t, or K << 24 | T for padding. `expert_mask` may be absent.
SortedRoutes aiter_sort_routes(const RouteTensors& routes, int64_t experts, int64_t block,
                               const Tensor& expert_mask);
// The inverse: local ids, with -1 and weight 0 for the routes that were masked.
RouteTensors aiter_unsort_routes(const SortedRoutes& sorted, int64_t tokens, int64_t top_k);

struct AiterPlacement {
  Tensor expert_map;   // [E + shared]: the fused shared experts follow the local ones
  Tensor expert_mask;  // [E + shared + 1]: 1 where held; the spare last id drops a route
  int64_t local_experts = 0;
};
AiterPlacement aiter_placement(const Tensor& expert_map, int64_t shared_experts);

// MegaMoE's ids, in which each rank's experts are followed by its copy of the shared one. Every token gains a
// route of weight 1 to that of `ep_rank`.
RouteTensors append_shared_expert(const RouteTensors& routes, int64_t experts, int64_t ep_size,
                                  int64_t ep_rank);
RouteTensors remove_shared_expert(const RouteTensors& routes, int64_t experts, int64_t ep_size);

}  // namespace moecheck
