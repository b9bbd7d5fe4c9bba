#include "kernels/combine.h"
#include "kernels/quantize.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

constexpr int kCombineWarps = 4;
constexpr int kSlotsAtOnce = 8;

// A warp takes part of one token.
struct TokenPart {
  __device__ __forceinline__ explicit TokenPart(int columns) {
    const uint32_t token_warps = ceil_div(columns, kWarpColumns);
    const uint32_t warp = grid_thread() / kWarpSize;
    token = warp / token_warps;
    column = warp % token_warps * kWarpColumns + threadIdx.x % kWarpSize * kVector;
  }

  int token;
  int column;
};

Grid token_part_grid(int tokens, int columns) {
  const int64_t warps = int64_t{tokens} * ceil_div(columns, kWarpColumns);
  return {ceil_div<int64_t>(warps, kCombineWarps), kCombineWarps * kWarpSize};
}

__device__ __forceinline__ void add_weighted(const Floats& values, float weight, Floats& sum) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = fmaf(weight, values[i], sum[i]);
}

__device__ __forceinline__ void add_zero_experts(const Combine& args, const TokenPart& part, Floats& sum) {
  const Routes& routes = args.routes;
  const Floats x = load_floats(args.x, part.token, part.column);
#pragma unroll 1
  for (int slot = 0; slot < routes.top_k; ++slot) {
    const int64_t id = route_id(routes, part.token, slot);
    if (id >= routes.experts && id - routes.experts < args.zero_experts)
      add_weighted(x, route_weight(routes, part.token, slot), sum);
  }
}

// Routes without an expert count as +0, which changes no sum that starts at +0.
// The bound lets the compiler spend the registers to have all loads in flight at once.
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, 8)
    combine_routes(const __grid_constant__ Combine args) {
  const Routes& routes = args.routes;
  const Rows& routed = args.routed;
  const int lane = threadIdx.x % kWarpSize;
  const TokenPart part(routed.columns);
  const auto [token, column] = part;
  if (token >= routes.tokens) return;

  Floats sum{};
  const uint32_t row_vectors = routed.pitch / kVector;
  const uint4* from =
      static_cast<const uint4*>(routed.data) + int64_t{token} * routes.slots * row_vectors + column / kVector;
  for (int first = 0; first < routes.slots; first += kSlotsAtOnce) {
    // The GEMMs have already waited for the routes.
    const bool is_route =
        lane < min(kSlotsAtOnce, routes.slots - first) && routed_expert(routes, token, first + lane) >= 0;
    const unsigned with_expert = __ballot_sync(kAllLanes, is_route);
    const unsigned present = column < routed.columns ? with_expert : 0;
    wait_for_previous_kernel();
    Packed values[kSlotsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i, from += row_vectors) {
      if ((present >> i & 1) != 0) values[i] = bit_cast<Packed>(__ldcs(from));
    }
#pragma unroll
    for (const Packed& packed : values) add_weighted(unpack(routed.dtype, packed), 1, sum);
  }
  if (column >= routed.columns) return;
  if (args.zero_experts > 0) add_zero_experts(args, part, sum);
  sum = times(sum, args.routed_scale);
  if (args.shared != nullptr)
    add_weighted(unpack(routed.dtype, load_aligned(args.shared + token * routed.pitch + column)), 1, sum);
  store_packed(args.out + int64_t{token} * routed.columns + column, pack(routed.dtype, sum),
               routed.columns - column);
}

// A slot that adds nothing counts as 0 * 0, whatever its weight.
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, 8)
    combine_rows(const __grid_constant__ CombineRows args) {
  follow_previous_kernel();
  const Routes& routes = args.routes;
  const Rows& y = args.y;
  const int lane = threadIdx.x % kWarpSize;
  const auto [token, column] = TokenPart(y.columns);
  if (token >= routes.tokens) return;

  Floats sum{};
  for (int first = 0; first < routes.slots; first += kSlotsAtOnce) {
    const bool is_slot = lane < min(kSlotsAtOnce, routes.slots - first);
    const int64_t named = is_slot ? route_id(routes, token, first + lane) : -1;
    const float given = is_slot ? route_weight(routes, token, first + lane) : 0;
    const int own_row = named >= 0 && named < y.count ? static_cast<int>(named) : -1;
    const float own_weight = own_row >= 0 ? given : 0;
    Packed values[kSlotsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const int row = __shfl_sync(kAllLanes, own_row, i);
      if (row >= 0) values[i] = load_packed(y, row, column);
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i)
      add_weighted(unpack(y.dtype, values[i]), __shfl_sync(kAllLanes, own_weight, i), sum);
  }
  store_packed(args.out + int64_t{token} * y.columns + column, pack(y.dtype, sum), y.columns - column);
}

}  // namespace

void launch(const Combine& args, const Stream& stream) {
  launch_kernel(combine_routes, token_part_grid(args.routes.tokens, args.routed.columns), stream, args);
}

void launch(const CombineRows& args, const Stream& stream) {
  launch_kernel(combine_rows, token_part_grid(args.routes.tokens, args.y.columns), stream, args);
}

}  // namespace cuda_backend
