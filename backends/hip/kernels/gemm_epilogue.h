// From a lane's sums to one route's results: scales, bias, router weight, rounding and activation.
#pragma once

#include "kernels/block.h"
#include "kernels/gemm.h"

namespace hip_backend {

// Where a lane's results of one tile lie.
struct ResultPlace {
  int64_t packed_row;  // over all experts
  int column;          // of the output
  int stage_offset;    // of the up half in a row of gemm1
};

DEVICE void show_values(float* stage, int width, const Gemm& gemm, int route, const ResultPlace& place,
                        const Results<float>& values) {
  if (stage == nullptr) return;
  const int room = gemm.routes.is_shared(route) ? 0 : gemm.weights.order.results() - place.column;
  const int64_t first = gemm.routes.stage_row(route) * width + place.stage_offset + place.column;
#pragma unroll
  for (int i = 0; i < kLaneResults; ++i) {
    if (i < room) stage[first + i] = values.value[i];
  }
}

DEVICE Results<float> widen_results(Element dtype, const Words<2>& codes) {
  Results<float> values;
#pragma unroll
  for (int i = 0; i < kLaneResults; ++i) values.value[i] = widen(dtype, codes.field<16>(i));
  return values;
}

DEVICE Words<2> finish_sums(const Gemm& gemm, int route, const ResultPlace& place, Results<float> sums) {
  const PackedWeights& weights = gemm.weights;
  const float* token_scales = gemm.tokens.row_scales;
  const bool weighs = gemm.routes.is_shared(route) ? gemm.weigh_shared : gemm.weigh_routed;
  const float weight = weighs ? gemm.routes.weights[route] : 1;
  Words<2> codes{};
#pragma unroll
  for (int i = 0; i < kLaneResults; ++i) {
    float& value = sums.value[i];
    if (token_scales != nullptr)
      value *= token_scales[route / gemm.routes_per_row] * weights.row_scales[place.packed_row + i];
    if (weights.bias != nullptr) value += weights.bias[place.packed_row + i];
    codes.set_field<16>(i, narrow(gemm.dtype, value * weight));
  }
  show_values(gemm.outputs.unweighted, weights.order.rows, gemm, route, place, sums);
  show_values(gemm.outputs.rounded, weights.order.rows, gemm, route, place, widen_results(gemm.dtype, codes));
  return codes;
}

DEVICE void store_results(const Gemm& gemm, int route, int column, const Words<2>& gates,
                          const Words<2>& ups) {
  Words<2> codes = gates;
  if (gemm.activation.gate_table != nullptr) {
    codes = {};
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i)
      codes.set_field<16>(i, gemm.activation(gemm.dtype, gates.field<16>(i), ups.field<16>(i)));
    show_values(gemm.outputs.activated, gemm.weights.order.results(), gemm, route, {.column = column},
                widen_results(gemm.dtype, codes));
  }
  if (gemm.outputs.values != nullptr)
    *reinterpret_cast<Words<2>*>(gemm.outputs.values + int64_t{route} * gemm.outputs.pitch + column) = codes;
}

// The lane's sums of both tiles of a pair.
DEVICE void run_epilogue(const Gemm& gemm, int route, int expert, int pair, const Results<float>& first,
                         const Results<float>& second) {
  const RowOrder& order = gemm.weights.order;
  const int row = result_row(thread_index() % kWaveLanes, 0);
  const int64_t base = int64_t{expert} * order.padded_rows() + row;
  const int column = pair * (order.gated ? kSide : 2 * kSide) + row;
  const Words<2> low =
      finish_sums(gemm, route, {base + int64_t{order.tile(pair, 0)} * kSide, column, 0}, first);
  const Words<2> high = finish_sums(gemm, route,
                                    {base + int64_t{order.tile(pair, 1)} * kSide,
                                     order.gated ? column : column + kSide, order.rows - order.results()},
                                    second);
  store_results(gemm, route, column, low, high);
  if (!order.gated) store_results(gemm, route, column + kSide, high, high);
}

}  // namespace hip_backend
