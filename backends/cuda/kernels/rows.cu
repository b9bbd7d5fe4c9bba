#include "kernels/activation.cuh"
#include "kernels/quantize.cuh"
#include "kernels/routes.cuh"
#include "kernels/row_kernels.h"

namespace cuda_backend {
namespace {

__global__ void weigh_inputs(const __grid_constant__ WeighInputs args) {
  follow_previous_kernel();
  const Routes& routes = args.routes;
  const int row_vectors = args.columns / kVector;
  const int64_t vectors = int64_t{routes.tokens} * routes.slots * row_vectors;
  for (int64_t vector = grid_thread(); vector < vectors; vector += grid_threads()) {
    const int route = vector / row_vectors;
    const int token = route / routes.slots;
    const int slot = route % routes.slots;
    const int column = vector % row_vectors * kVector;
    const float weight = slot < routes.top_k ? route_weight(routes, token, slot) : 1;
    const Packed values = pack(args.x.dtype, times(load_floats(args.x, token, column), weight));
    store_aligned(args.values + vector * kVector, first_values(values, args.x.columns - column));
  }
}

__global__ void activate_rows(const __grid_constant__ Activate args) {
  follow_previous_kernel();
  const int columns = args.activation.gated ? args.z.columns / 2 : args.z.columns;
  const int row_vectors = ceil_div(columns, kVector);
  for (int64_t vector = grid_thread(); vector < args.z.count * row_vectors; vector += grid_threads()) {
    const int64_t row = vector / row_vectors;
    const int column = vector % row_vectors * kVector;
    const Packed gate[] = {load_packed(args.z, row, column)};
    const Packed up[] = {load_packed(args.z, row, columns + column)};
    Packed h[1];
    activate(args.activation, args.z.dtype, gate, up, h, [] {});
    store_packed(args.out + row * columns + column, h[0], columns - column);
  }
}

constexpr int kWarpColumns = kWarpSize * kVector;
constexpr int kCombineWarps = 4;

// A warp takes part of one token. Routes without an expert count as +0, which changes no sum that starts at
// +0.
// The bound lets the compiler spend the registers to have all loads in flight at once.
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, 8)
    combine_routes(const __grid_constant__ Combine args) {
  constexpr int kAtOnce = 8;
  const Routes& routes = args.routes;
  const Rows& routed = args.routed;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t token_warps = ceil_div(routed.columns, kWarpColumns);
  const uint32_t warp = grid_thread() / kWarpSize;
  const int token = warp / token_warps;
  const int column = warp % token_warps * kWarpColumns + lane * kVector;
  if (token >= routes.tokens) return;

  Floats sum{};
  const auto add = [&](const Packed& packed) {
    const Floats values = unpack(routed.dtype, packed);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum[i] += values[i];
  };
  const uint32_t row_vectors = routed.pitch / kVector;
  const uint4* from =
      static_cast<const uint4*>(routed.data) + int64_t{token} * routes.slots * row_vectors + column / kVector;
  for (int first = 0; first < routes.slots; first += kAtOnce) {
    // The GEMMs have already waited for the routes.
    const bool has_expert =
        lane < min(kAtOnce, routes.slots - first) && local_expert(routes, token, first + lane) >= 0;
    const unsigned with_expert = __ballot_sync(kAllLanes, has_expert);
    const unsigned present = column < routed.columns ? with_expert : 0;
    wait_for_previous_kernel();
    Packed values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += row_vectors) {
      if ((present >> i & 1) != 0) values[i] = bit_cast<Packed>(__ldcs(from));
    }
#pragma unroll
    for (const Packed& packed : values) add(packed);
  }
  if (column >= routed.columns) return;
  if (args.shared != nullptr) add(load_aligned(args.shared + token * routed.pitch + column));
  store_packed(args.out + int64_t{token} * routed.columns + column, pack(routed.dtype, sum),
               routed.columns - column);
}

template <class Element>
__device__ __forceinline__ Element element_at(const void* data, int64_t index) {
  return index < 0 ? 0 : static_cast<const Element*>(data)[index];
}

__global__ void copy_rows(const __grid_constant__ CopyRows args) {
  follow_previous_kernel();
  const Routes& routes = args.routes;
  const int64_t count = int64_t{routes.tokens} * routes.top_k * args.to_columns;
  for (int64_t index = grid_thread(); index < count; index += grid_threads()) {
    const int row = index / args.to_columns;
    const int column = index % args.to_columns;
    const int token = row / routes.top_k;
    const int slot = row % routes.top_k;
    const bool present = column < args.from_columns && local_expert(routes, token, slot) >= 0;
    const int64_t from = present ? (int64_t{token} * routes.slots + slot) * args.from_pitch + column : -1;
    const int64_t to = row * args.to_pitch + column;
    if (args.to_f32) {
      static_cast<float*>(args.to)[to] = widen(args.dtype, element_at<uint16_t>(args.from, from));
    } else if (args.element_bytes == 4) {
      static_cast<uint32_t*>(args.to)[to] = element_at<uint32_t>(args.from, from);
    } else if (args.element_bytes == 2) {
      static_cast<uint16_t*>(args.to)[to] = element_at<uint16_t>(args.from, from);
    } else {
      static_cast<uint8_t*>(args.to)[to] = element_at<uint8_t>(args.from, from);
    }
  }
}

}  // namespace

void launch(const WeighInputs& args, const Stream& stream) {
  const int64_t vectors = int64_t{args.routes.tokens} * args.routes.slots * (args.columns / kVector);
  launch_kernel(weigh_inputs, strided_grid(vectors, stream), stream, args);
}

void launch(const Activate& args, const Stream& stream) {
  launch_kernel(activate_rows, strided_grid(args.z.count * ceil_div(args.z.columns, kVector), stream), stream,
                args);
}

void launch(const Combine& args, const Stream& stream) {
  const int64_t warps = int64_t{args.routes.tokens} * ceil_div(args.routed.columns, kWarpColumns);
  launch_kernel(combine_routes, {ceil_div<int64_t>(warps, kCombineWarps), kCombineWarps * kWarpSize}, stream,
                args);
}

void launch(const CopyRows& args, const Stream& stream) {
  const int64_t count = int64_t{args.routes.tokens} * args.routes.top_k * args.to_columns;
  launch_kernel(copy_rows, strided_grid(count, stream), stream, args);
}

}  // namespace cuda_backend
