#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// The packed expert that a route goes to, or -1.
__device__ __forceinline__ int local_expert(const Routes& routes, int token, int slot) {
  if (slot >= routes.top_k) return token % routes.ep_size == routes.ep_rank ? routes.local_experts : -1;
  if (routes.ids == nullptr) return 0;
  const int64_t index = token * routes.ids_pitch + slot;
  const int64_t id = routes.wide_ids ? __ldcg(static_cast<const long long*>(routes.ids) + index)
                                     : __ldcg(static_cast<const int32_t*>(routes.ids) + index);
  if (id < 0 || id >= routes.experts) return -1;
  const int expert = routes.expert_map != nullptr ? routes.expert_map[id] : static_cast<int>(id);
  return expert >= 0 && expert < routes.local_experts ? expert : -1;
}

__device__ __forceinline__ float route_weight(const Routes& routes, int token, int slot) {
  if (slot >= routes.top_k)
    return routes.shared_weights != nullptr ? __ldcg(routes.shared_weights + token) : 1;
  return routes.weights != nullptr ? __ldcg(routes.weights + token * routes.weights_pitch + slot) : 1;
}

}  // namespace cuda_backend
