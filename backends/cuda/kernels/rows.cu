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
    store_packed(args.out + row * columns + column, activate_vector(args.activation, args.z, row, column),
                 columns - column);
  }
}

// A warp takes a row.
__global__ void normalize_rows(const __grid_constant__ Normalize args) {
  follow_previous_kernel();
  const Rows& rows = args.rows;
  const auto for_each_column = [&](auto visit) {
    for (int column = threadIdx.x * kVector; column < rows.columns; column += kWarpColumns)
      visit(column, load_floats(rows, blockIdx.x, column));
  };
  double squares = 0;
  for_each_column([&](int /*column*/, const Floats& values) {
    for (const double value : values.values) squares += value * value;
  });
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    squares += __shfl_xor_sync(kAllLanes, squares, distance);
  const auto root = static_cast<float>(sqrt(squares / rows.columns + args.eps));
  for_each_column([&](int column, Floats values) {
    const Floats gains = unpack(rows.dtype, load_packed(args.gains + column, rows.columns - column));
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = round_to(rows.dtype, values[i] / root) * gains[i];
    store_packed(args.out + int64_t{blockIdx.x} * rows.columns + column, pack(rows.dtype, values),
                 rows.columns - column);
  });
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
    const int route = token * routes.slots + slot;
    const int64_t from =
        column < args.from_columns && has_expert(routes, route) ? route * args.from_pitch + column : -1;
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

void launch(const Normalize& args, const Stream& stream) {
  launch_kernel(normalize_rows, {args.rows.count, kWarpSize}, stream, args);
}

void launch(const CopyRows& args, const Stream& stream) {
  const int64_t count = int64_t{args.routes.tokens} * args.routes.top_k * args.to_columns;
  launch_kernel(copy_rows, strided_grid(count, stream), stream, args);
}

}  // namespace cuda_backend
