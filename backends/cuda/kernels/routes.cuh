#pragma once

#include "kernels/launch.cuh"
#include "kernels/numbers.cuh"

namespace cuda_backend {

__device__ __forceinline__ int64_t route_id(const Routes& routes, int token, int slot) {
  const int64_t index = token * routes.ids_pitch + slot;
  return routes.wide_ids ? __ldcg(static_cast<const long long*>(routes.ids) + index)
                         : __ldcg(static_cast<const int32_t*>(routes.ids) + index);
}

// Of an id that names a routed expert: the packed expert that takes this token, or -1.
__device__ __forceinline__ int place_expert(const Routes& routes, int token, int id) {
  if (const Replicas& replicas = routes.replicas; replicas.counts != nullptr) {
    const uint32_t copies = max(1, min(replicas.counts[id], replicas.pitch));
    id = replicas.ids[id * replicas.pitch + token * replicas.token_factor % copies];
  }
  const int expert = routes.expert_map != nullptr && id >= 0 ? routes.expert_map[id] : id;
  return expert >= 0 && expert < routes.local_experts ? expert : -1;
}

// The same for any route, unless rows are masked.
__device__ __forceinline__ int routed_expert(const Routes& routes, int token, int slot) {
  if (slot >= routes.top_k) return token % routes.ep_size == routes.ep_rank ? routes.local_experts : -1;
  if (routes.ids == nullptr) return 0;
  const int64_t id = route_id(routes, token, slot);
  return id >= 0 && id < routes.experts ? place_expert(routes, token, static_cast<int>(id)) : -1;
}

__device__ __forceinline__ bool has_expert(const Routes& routes, int route) {
  if (const int capacity = routes.groups.capacity; capacity > 0)
    return route % capacity < routes.groups.counts[route / capacity];
  return routed_expert(routes, route / routes.slots, route % routes.slots) >= 0;
}

__device__ __forceinline__ float route_weight(const Routes& routes, int token, int slot) {
  if (slot >= routes.top_k)
    return (routes.shared_weights != nullptr ? __ldcg(routes.shared_weights + token) : 1) *
           routes.shared_factor;
  return routes.weights != nullptr ? __ldcg(routes.weights + token * routes.weights_pitch + slot) : 1;
}

inline constexpr int kWarpColumns = kWarpSize * kVector;

// For a kernel that calls for_each_vector().
inline Grid vector_grid(const Routes& routes, int columns, const Stream& stream) {
  return strided_grid(int64_t{routes.tokens} * routes.slots * ceil_div(columns, kWarpColumns) * kWarpSize,
                      stream);
}

// Calls visit(row, column) along the rows of the routes that have an expert, or with kEveryRow of all. A
// whole warp makes each call, so its last lanes may be past `columns`.
template <bool kEveryRow, class Visit>
__device__ __forceinline__ void for_each_vector(const Routes& routes, int columns, Visit visit) {
  const uint32_t row_parts = ceil_div(columns, kWarpColumns);
  const int64_t parts = int64_t{routes.tokens} * routes.slots * row_parts;
  const int64_t warps = grid_threads() / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const auto visit_part = [&](uint32_t part) {
    visit(part / row_parts, part % row_parts * kWarpColumns + lane * kVector);
  };
  if constexpr (kEveryRow) {
    for (int64_t part = grid_thread() / kWarpSize; part < parts; part += warps) visit_part(part);
  } else {
    // A warp looks at 32 places at once, since most may be padding.
    for (int64_t first = grid_thread() / kWarpSize; first < parts; first += warps * kWarpSize) {
      const int64_t own = first + lane * warps;
      const bool wanted = own < parts && has_expert(routes, static_cast<uint32_t>(own) / row_parts);
      for (unsigned left = __ballot_sync(kAllLanes, wanted); left != 0; left &= left - 1)
        visit_part(first + (__ffs(left) - 1) * warps);
    }
  }
}

}  // namespace cuda_backend
