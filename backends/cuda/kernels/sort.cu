// A counting sort of the routes by expert. Each block counts and places its own share; with several blocks,
// the counting is a kernel of its own. The order within an expert varies, but no result depends on it.
#include "kernels/grouped_gemm.h"
#include "kernels/launch.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

constexpr int kThreads = 512;
constexpr int kLeastShare = 2 * kThreads;

// Calls visit(token, slot, expert) for the routes of this block's share that have an expert.
template <class Visit>
__device__ __forceinline__ void for_each_route(const Routes& routes, Visit visit) {
  const int64_t count = int64_t{routes.tokens} * routes.slots;
  for (int64_t route = grid_thread(); route < count; route += grid_threads()) {
    const int token = int(route) / routes.slots;
    const int slot = int(route) % routes.slots;
    // Fetched beside the id, so that the placing pass does not wait for main memory again.
    if (routes.weights != nullptr) prefetch(routes.weights + token * routes.weights_pitch);
    const int expert = local_expert(routes, token, slot);
    if (expert >= 0) visit(token, slot, expert);
  }
}

__device__ __forceinline__ void count_share(const SortRoutes& args, int* counters) {
  const Routes& routes = args.schedule.routes;
  for (int i = threadIdx.x; i <= routes.local_experts; i += kThreads) counters[i] = 0;
  __syncthreads();
  if (!args.routes_ready) wait_for_previous_kernel();
  for_each_route(routes, [&](int, int, int expert) { atomicAdd(counters + expert, 1); });
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) count_routes(const __grid_constant__ SortRoutes args) {
  extern __shared__ int counters[];
  const int experts = args.schedule.routes.local_experts + 1;
  let_next_kernel_start();
  count_share(args, counters);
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
    const int skipped = first * args.batch_tokens;
    args.schedule.bands[whole.first_batch + batch] = {
        whole.expert, whole.first_route + skipped,
        min(whole.routes - skipped, Band::kMaxBatches * args.batch_tokens), whole.first_batch + first};
  }
}

__global__ void __launch_bounds__(kThreads) sort_routes(const __grid_constant__ SortRoutes args) {
  extern __shared__ int counters[];  // of each expert: its routes, and then where the next one goes
  const Schedule& schedule = args.schedule;
  const Routes& routes = schedule.routes;
  const int experts = routes.local_experts + 1;
  let_next_kernel_start();
  if (gridDim.x == 1) {
    count_share(args, counters);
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
        count += __ldcg(args.counts + (block * experts + expert));
      }
    }
    const int batches = ceil_div(count, args.batch_tokens);
    const uint64_t before = sum_before(uint64_t(batches) << 32 | count, totals);
    if (count == 0) continue;
    counters[expert] = int(before) + earlier;
    write_bands(args, {expert, int(before), count, int(before >> 32)}, batches);
  }
  for (int64_t batch = (totals >> 32) + grid_thread(); batch < schedule.max_batches;
       batch += grid_threads()) {
    schedule.bands[batch] = {};
  }
  __syncthreads();

  for_each_route(routes, [&](int token, int slot, int expert) {
    schedule.sorted[atomicAdd(counters + expert, 1)] = {token * routes.slots + slot,
                                                        route_weight(routes, token, slot)};
  });
  wait_for_previous_kernel();
}

}  // namespace

void launch(const SortRoutes& args, const Stream& stream) {
  const Routes& routes = args.schedule.routes;
  const int blocks =
      std::min(ceil_div(routes.tokens * routes.slots, kLeastShare), int{SortRoutes::kMaxBlocks});
  const Grid grid{blocks, kThreads, sizeof(int) * (routes.local_experts + 1), true};
  if (blocks > 1) launch_kernel(count_routes, grid, stream, args);
  launch_kernel(sort_routes, grid, stream, args);
}

}  // namespace cuda_backend
