#include "kernels/octet.h"
#include "kernels/routes.h"

namespace hip_backend {

DEVICE int32_t find_expert(const ResolveRoutes& kernel, int token, int slot) {
  // A fused shared expert comes last, and each token has it on one rank.
  if (slot >= kernel.routes.top_k)
    return token % kernel.ep_size == kernel.ep_rank ? kernel.tally.experts - 1 : Routes::kOtherRank;
  const int64_t index = token * kernel.ids_pitch + slot;
  const int64_t id = kernel.wide_ids ? static_cast<const int64_t*>(kernel.ids)[index]
                                     : static_cast<const int32_t*>(kernel.ids)[index];
  if (id < 0 || id >= kernel.global_experts) return Routes::kNoExpert;
  const int32_t local = kernel.expert_map != nullptr ? kernel.expert_map[id] : static_cast<int32_t>(id);
  return local >= 0 && local < kernel.tally.experts ? local : Routes::kOtherRank;
}

DEVICE void run_item(const ResolveRoutes& kernel, int64_t route) {
  const Routes& routes = kernel.routes;
  const int token = static_cast<int>(route) / routes.slots;
  const int slot = static_cast<int>(route) % routes.slots;
  const int32_t expert = find_expert(kernel, token, slot);
  routes.experts[route] = expert;
  if (slot < routes.top_k) {
    routes.weights[route] = load_value(kernel.weights, token, slot);
  } else {
    routes.weights[route] = kernel.shared_gates != nullptr ? kernel.shared_gates[token] : 1;
  }
  if (expert >= 0) kernel.tally.places[route] = atomicAdd(kernel.tally.loads + expert, 1);
}

struct Extent {
  int32_t routes;
  int32_t tiles;
};

// One block. Each thread takes a range of experts, which starts where those of the threads before it end.
DEVICE void run_job(const PlanTiles& kernel, int64_t /*job*/) {
  const Schedule& schedule = kernel.schedule;
  const int each = ceil_div(kernel.tally.experts, PlanTiles::kThreads);
  const int begin = thread_index() * each;
  const int end = smaller(begin + each, kernel.tally.experts);
  Extent own{};
  for (int expert = begin; expert < end; ++expert) {
    own.routes += kernel.tally.loads[expert];
    own.tiles += ceil_div(kernel.tally.loads[expert], schedule.tile_size);
  }
  auto* extents = shared_memory<Extent>();
  extents[thread_index()] = own;
  __syncthreads();

  Extent next{};
  int used_tiles = 0;
  for (int thread = 0; thread * each < kernel.tally.experts; ++thread) {
    used_tiles += extents[thread].tiles;
    if (thread < thread_index()) next = {next.routes + extents[thread].routes, used_tiles};
  }
  for (int expert = begin; expert < end; ++expert) {
    const int load = kernel.tally.loads[expert];
    kernel.starts[expert] = next.routes;
    for (int done = 0; done < load; done += schedule.tile_size)
      schedule.tiles[next.tiles++] = {expert, next.routes + done, smaller(schedule.tile_size, load - done)};
    next.routes += load;
  }
  for (int tile = used_tiles + thread_index(); tile < schedule.most_tiles; tile += PlanTiles::kThreads)
    schedule.tiles[tile] = {0, 0, 0};
}

DEVICE void run_item(const ScatterRoutes& kernel, int64_t route) {
  const int32_t expert = kernel.routes.experts[route];
  if (expert >= 0)
    kernel.schedule.sorted[kernel.starts[expert] + kernel.tally.places[route]] = static_cast<int32_t>(route);
}

DEVICE void add_octet(Octet& sum, const Octet& term) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sum.value[i] += term.value[i];
}

DEVICE void run_item(const Combine& kernel, int64_t item) {
  const Routes& routes = kernel.routes;
  const int columns = kernel.routed.columns;
  const int row = static_cast<int>(item / ceil_div(columns, kOctet));
  const int column = static_cast<int>(item % ceil_div(columns, kOctet)) * kOctet;
  Octet sum{};
  if (!kernel.unsummed) {
    for (int route = row * routes.slots; route < (row + 1) * routes.slots; ++route) {
      if (routes.is_local(route)) add_octet(sum, load_octet(kernel.routed, route, column));
    }
    if (kernel.shared.count > 0) add_octet(sum, load_octet(kernel.shared, row, column));
  } else if (routes.is_local(row)) {
    sum = load_octet(kernel.routed, row, column);
  }
  store_octet(kernel.out + int64_t{row} * columns + column, columns - column,
              narrow_octet(kernel.routed.type, sum));
}

void launch(const ResolveRoutes& kernel, hipStream_t stream) {
  launch_items(kernel, kernel.routes.count, stream);
}

void launch(const PlanTiles& kernel, hipStream_t stream) {
  launch_jobs(kernel, 1, PlanTiles::kThreads * sizeof(Extent), stream);
}

void launch(const ScatterRoutes& kernel, hipStream_t stream) {
  launch_items(kernel, kernel.routes.count, stream);
}

void launch(const Combine& kernel, hipStream_t stream) {
  const int64_t rows = kernel.routes.count / (kernel.unsummed ? 1 : kernel.routes.slots);
  launch_items(kernel, rows * ceil_div(kernel.routed.columns, kOctet), stream);
}

}  // namespace hip_backend
