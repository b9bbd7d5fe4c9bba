// A counting sort of the routes by expert. Each block counts and places its own share; with several blocks,
// the counting is a kernel of its own. For a GEMM the order within an expert varies, but no result depends on
// it.
#include "kernels/grouped_gemm.h"
#include "kernels/launch.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

constexpr int kThreads = 512;
constexpr int kLeastShare = 2 * kThreads;

// This thread's routes. It looks the first ones up at once and holds them, which in most calls are all.
template <bool kWeighted>
class Share {
 public:
  __device__ __forceinline__ Share(const Routes& routes, bool routes_ready) : routes_(routes) {
    if (!routes_ready) wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = start(grid_thread() + i * grid_threads());
#pragma unroll
    for (Route& route : held_) finish(route);
  }

  // Calls visit(expert, sorted) for those that have an expert.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (const Route& route : held_) {
      if (route.expert >= 0) visit(route.expert, route.sorted);
    }
#pragma unroll 1
    for (int64_t index = grid_thread() + kHeld * grid_threads(); index < count(); index += grid_threads()) {
      Route route = start(index);
      finish(route);
      if (route.expert >= 0) visit(route.expert, route.sorted);
    }
  }

 private:
  static constexpr int kHeld = kLeastShare / kThreads;

  struct Route {
    int token = -1;
    int slot = 0;
    int expert = -1;
    SortedRoute sorted{};
  };

  __device__ __forceinline__ int count() const { return routes_.tokens * routes_.slots; }

  // Asks main memory for all that finish() reads.
  __device__ __forceinline__ Route start(int64_t index) const {
    if (index >= count()) return {};
    const Route route{int(index) / routes_.slots, int(index) % routes_.slots, -1, {int(index)}};
    if (routes_.ids != nullptr) {
      prefetch(static_cast<const int32_t*>(routes_.ids) +
               (route.token * routes_.ids_pitch << int{routes_.wide_ids}));
    }
    if (routes_.weights != nullptr) prefetch(routes_.weights + route.token * routes_.weights_pitch);
    return route;
  }

  __device__ __forceinline__ void finish(Route& route) const {
    if (route.token < 0) return;
    route.expert = routed_expert(routes_, route.token, route.slot);
    if (kWeighted) route.sorted.weight = route_weight(routes_, route.token, route.slot);
  }

  const Routes& routes_;
  Route held_[kHeld];
};

template <bool kWeighted>
__device__ __forceinline__ void count_share(const Share<kWeighted>& share, int experts, int* counters) {
  for (int i = threadIdx.x; i < experts; i += kThreads) counters[i] = 0;
  __syncthreads();
  share.for_each([&](int expert, SortedRoute) { atomicAdd(counters + expert, 1); });
  __syncthreads();
}

struct CountRoutes {
  Routes routes;
  int32_t* counts;
  bool routes_ready;
};

__global__ void __launch_bounds__(kThreads) count_routes(const __grid_constant__ CountRoutes args) {
  extern __shared__ int counters[];
  const int experts = args.routes.local_experts + 1;
  let_next_kernel_start();
  count_share(Share<false>(args.routes, args.routes_ready), experts, counters);
  for (int i = threadIdx.x; i < experts; i += kThreads) args.counts[blockIdx.x * experts + i] = counters[i];
  wait_for_previous_kernel();
}

// The sum over the threads before this one, plus `carry`, which then grows by the sum over all.
__device__ __forceinline__ uint64_t sum_before(uint64_t value, uint64_t& carry) {
  __shared__ uint64_t of_warps[kThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  uint64_t through = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t other = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += other;
  }
  if (lane == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = through;
  __syncthreads();
  uint64_t before = carry + through - value;
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    if (warp < threadIdx.x / kWarpSize) before += of_warps[warp];
    carry += of_warps[warp];
  }
  __syncthreads();
  return before;
}

__device__ __forceinline__ void write_bands(const SortRoutes& args, const Band& whole, int batches) {
  for (int batch = blockIdx.x; batch < batches; batch += gridDim.x) {
    const int first = batch / Band::kMaxBatches * Band::kMaxBatches;
    const int batch_tokens = args.schedule.batch_tokens();
    const int skipped = first * batch_tokens;
    args.schedule.bands[whole.first_batch + batch] = {
        whole.expert, whole.first_route + skipped,
        min(whole.routes - skipped, Band::kMaxBatches * batch_tokens), whole.first_batch + first};
  }
}

// Also clears the counters of the GEMMs.
__device__ __forceinline__ void end_bands(const SortRoutes& args, int batches) {
  const Schedule& schedule = args.schedule;
  for (int64_t batch = grid_thread(); batch < schedule.max_batches; batch += grid_threads()) {
    if (batch >= batches) schedule.bands[batch] = {};
    schedule.progress[batch] = 0;
  }
  if (grid_thread() < SortRoutes::kJobCounters) args.taken_jobs[threadIdx.x] = 0;
}

// Calls start(band, batches) with all the routes of each expert in use, which returns where the first goes.
// Leaves in `counters` where this block's first goes. Returns the number of batches.
template <bool kWeighted, class Start>
__device__ __forceinline__ int place_experts(const Share<kWeighted>& share, int experts,
                                             const int32_t* counts, int batch_tokens, int* counters,
                                             Start start) {
  if (gridDim.x == 1) {
    count_share(share, experts, counters);
  } else {
    wait_for_previous_kernel();
  }

  uint64_t totals = 0;  // batches in the high half, routes in the low
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    int count = gridDim.x == 1 && expert < experts ? counters[expert] : 0;
    int earlier = 0;  // in the shares before this block's
    if (gridDim.x > 1 && expert < experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        if (block == blockIdx.x) earlier = count;
        count += __ldcg(counts + (block * experts + expert));
      }
    }
    const int batches = ceil_div(count, batch_tokens);
    const uint64_t before = sum_before(uint64_t(batches) << 32 | count, totals);
    if (count > 0)
      counters[expert] = start(Band{expert, int(before), count, int(before >> 32)}, batches) + earlier;
  }
  __syncthreads();
  return totals >> 32;
}

__global__ void __launch_bounds__(kThreads) sort_routes(const __grid_constant__ SortRoutes args) {
  extern __shared__ int counters[];
  const Schedule& schedule = args.schedule;
  const Routes& routes = schedule.routes;
  const auto start = [&](const Band& whole, int batches) {
    write_bands(args, whole, batches);
    return whole.first_route;
  };
  let_next_kernel_start();
  const Share<true> share(routes, args.routes_ready);
  const int batches =
      place_experts(share, routes.local_experts + 1, args.counts, schedule.batch_tokens(), counters, start);
  share.for_each(
      [&](int expert, SortedRoute route) { schedule.sorted[atomicAdd(counters + expert, 1)] = route; });
  end_bands(args, batches);
  wait_for_previous_kernel();
}

// Grouped rows are in order already, so one block makes their bands from the counts.
__global__ void __launch_bounds__(kThreads) cut_groups(const __grid_constant__ SortRoutes args) {
  const Routes& routes = args.schedule.routes;
  const RowGroups& groups = routes.groups;
  const bool masked = groups.capacity > 0;
  let_next_kernel_start();
  uint64_t totals = 0;  // batches in the high half, rows in the low
  for (int first = 0; first < routes.local_experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int most = masked ? groups.capacity : routes.tokens;
    const int count = expert < routes.local_experts ? max(0, min(groups.counts[expert], most)) : 0;
    const int rows = masked ? groups.capacity : round_up(count, groups.alignment);
    const int batches = ceil_div(count, args.schedule.batch_tokens());
    const uint64_t before =
        sum_before(uint64_t(batches) << 32 | (expert < routes.local_experts ? rows : 0), totals);
    write_bands(args, {expert, int(before), count, int(before >> 32)}, batches);
  }
  end_bands(args, totals >> 32);
  wait_for_previous_kernel();
}

// As an atomic increment of the expert's counter, but the first `threads` take their turns in order.
__device__ __forceinline__ int take_place_in_order(int* counters, int expert, int threads) {
  const unsigned alike = __match_any_sync(kAllLanes, expert);
  const int rank = __popc(alike & ((1U << threadIdx.x % kWarpSize) - 1));
  int first = 0;
  for (int warp = 0; warp * kWarpSize < threads; ++warp) {
    if (warp == threadIdx.x / kWarpSize && rank == 0 && expert >= 0) {
      first = counters[expert];
      counters[expert] = first + __popc(alike);
    }
    __syncthreads();
  }
  return __shfl_sync(kAllLanes, first, __ffs(alike) - 1) + rank;
}

// Here the order is a result, so it may not vary.
__global__ void __launch_bounds__(kThreads) align_routes(const __grid_constant__ AlignRoutes args) {
  extern __shared__ int counters[];
  const Routes& routes = args.routes;
  const int size = args.batch_tokens;
  const auto start = [&](const Band& whole, int blocks) {
    const int first = whole.first_batch * size;
    for (int block = blockIdx.x; block < blocks; block += gridDim.x)
      args.block_experts[whole.first_batch + block] = whole.expert;
    for (int entry = whole.routes + blockIdx.x; entry < blocks * size; entry += gridDim.x)
      args.sorted_routes[first + entry] = routes.tokens * routes.slots;
    return first;
  };
  let_next_kernel_start();
  const int blocks =
      place_experts(Share<false>(routes, true), routes.local_experts + 1, args.counts, size, counters, start);
  if (grid_thread() == 0) *args.padded_count = blocks * size;
  const int count = routes.tokens * routes.slots;
  for (int first = blockIdx.x * kThreads; first < count; first += gridDim.x * kThreads) {
    const int route = first + threadIdx.x;
    const int expert = route < count ? routed_expert(routes, route / routes.slots, route % routes.slots) : -1;
    const int place = take_place_in_order(counters, expert, min(count - first, kThreads));
    if (expert >= 0) args.sorted_routes[place] = route;
  }
  wait_for_previous_kernel();
}

// Launches the counting where it is a kernel of its own, and returns the grid of the sort.
Grid count_ahead(const CountRoutes& args, const Stream& stream) {
  const Routes& routes = args.routes;
  const int blocks =
      std::clamp(ceil_div(routes.tokens * routes.slots, kLeastShare), 1, int{SortRoutes::kMaxBlocks});
  const Grid grid{blocks, kThreads, sizeof(int) * (routes.local_experts + 1), true};
  if (blocks > 1) launch_kernel(count_routes, grid, stream, args);
  return grid;
}

}  // namespace

void launch(const SortRoutes& args, const Stream& stream) {
  const Routes& routes = args.schedule.routes;
  if (routes.groups.exist()) return launch_kernel(cut_groups, {1, kThreads, 0, true}, stream, args);
  launch_kernel(sort_routes, count_ahead({routes, args.counts, args.routes_ready}, stream), stream, args);
}

void launch(const AlignRoutes& args, const Stream& stream) {
  launch_kernel(align_routes, count_ahead({args.routes, args.counts, true}, stream), stream, args);
}

}  // namespace cuda_backend
