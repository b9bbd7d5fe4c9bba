#pragma once

// Moves rows between the order of their routes and the grouping by expert of docs/expert-parallel.md.

#include "reference/core/tensor.h"
#include "reference/layer/packing.h"

namespace moecheck {

// The rows that so many routes can need, if each expert's are padded to the alignment.
int64_t aligned_room(int64_t routes, int64_t experts, int64_t alignment);

struct RowGrouping {
  Shape axes;                 // the leading ones of a grouped tensor
  std::vector<int64_t> rows;  // of each route, counted through those axes; -1 if it has no expert
  TensorMap tensors;          // "counts" and "row_experts", where the form has them
};

// `ids` has each route's expert, or a number outside 0 to experts - 1. A masked expert has `capacity` rows.
// Under RowForm::Tokens every route keeps its place.
Shape grouped_axes(const Packing& packing, const Shape& routes, int64_t experts, int64_t capacity);
RowGrouping group_routes(const Packing& packing, const Tensor& ids, int64_t experts, int64_t capacity);

// Route r takes row r / `routes_per_row` of `values`, whose last axis holds a row. The rest is poisoned.
Tensor spread_rows(const RowGrouping& grouping, const Tensor& values, int64_t routes_per_row);
// [routes, the last axis], with zeros for a row of -1.
Tensor collect_rows(std::span<const int64_t> rows, const Tensor& grouped);

}  // namespace moecheck
