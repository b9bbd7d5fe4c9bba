// A counting sort of the routes by expert. Each block counts all routes and then places its own share, so no
// block waits for another. The order within an expert varies from run to run, but no result depends on it.
#include "kernels/grouped_gemm.h"
#include "kernels/launch.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

constexpr int kThreads = 512;
constexpr int kAtOnce = 8;  // routes that a thread loads before it uses one

// Calls visit(token, slot, expert) for the routes of these tokens. A thread keeps its slot, to save
// divisions.
template <class Visit>
__device__ __forceinline__ void for_each_route(const Routes& routes, int begin, int end, Visit visit) {
  const int stride = kThreads / routes.slots;
  const int slot = threadIdx.x % routes.slots;
  if (threadIdx.x >= stride * routes.slots) return;
  for (int first = begin + threadIdx.x / routes.slots; first < end; first += kAtOnce * stride) {
    int64_t ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) ids[i] = route_id(routes, min(first + i * stride, end - 1), slot);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = first + i * stride;
      if (token >= end) break;
      const int expert = local_expert(routes, token, slot, ids[i]);
      if (expert >= 0) visit(token, slot, expert);
    }
  }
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
  extern __shared__ int counters[];
  const Schedule& schedule = args.schedule;
  const Routes& routes = schedule.routes;
  const int experts = routes.local_experts + 1;
  int* earlier = counters;  // routes in the shares before this block's; then where its next route goes
  int* later = counters + experts;
  const int share = ceil_div<int>(routes.tokens, gridDim.x);
  const int begin = blockIdx.x * share;

  let_next_kernel_start();
  for (int i = threadIdx.x; i < 2 * experts; i += kThreads) counters[i] = 0;
  __syncthreads();
  if (!args.routes_ready) wait_for_previous_kernel();
  for_each_route(routes, 0, routes.tokens, [&](int token, int, int expert) {
    atomicAdd((token < begin ? earlier : later) + expert, 1);
  });
  __syncthreads();

  uint64_t totals = 0;  // batches in the high half, routes in the low
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int count = expert < experts ? earlier[expert] + later[expert] : 0;
    const int batches = ceil_div(count, args.batch_tokens);
    const uint64_t before = sum_before(uint64_t(batches) << 32 | count, totals);
    if (count == 0) continue;
    earlier[expert] += int(before);
    write_bands(args, {expert, int(before), count, int(before >> 32)}, batches);
  }
  for (int64_t batch = (totals >> 32) + grid_thread(); batch < schedule.max_batches;
       batch += grid_threads()) {
    schedule.bands[batch] = {};
  }
  __syncthreads();

  for_each_route(routes, begin, min(begin + share, routes.tokens), [&](int token, int slot, int expert) {
    schedule.sorted[atomicAdd(earlier + expert, 1)] = {token * routes.slots + slot,
                                                       route_weight(routes, token, slot)};
  });
  wait_for_previous_kernel();
}

}  // namespace

void launch(const SortRoutes& args, const Stream& stream) {
  const Routes& routes = args.schedule.routes;
  const int blocks = std::min(ceil_div(routes.tokens * routes.slots, kThreads), stream.multiprocessors);
  launch_kernel(sort_routes, {blocks, kThreads, 2 * sizeof(int) * (routes.local_experts + 1), true}, stream,
                args);
}

}  // namespace cuda_backend
