#include "grouped_rows.h"

#include <algorithm>

#include "host.h"

namespace cpu_backend {

GroupedRows::GroupedRows(const Call& call, const DLTensor& data)
    : call_(call),
      layout_(static_cast<Layout>(choice(call, "scale_layout", {"rows", "columns", "packed"}))),
      rows_per_matrix_(data.shape[data.ndim - 2]) {
  const bool masked = data.ndim == 3;
  const DLTensor* row_experts = moecheck_input(&call, "row_experts");
  for (int64_t matrix = 0; matrix < (masked ? data.shape[0] : 1); ++matrix) {
    const int64_t rows = masked ? load_integer(required_input(call, "counts"), matrix) : rows_per_matrix_;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t expert = row_experts != nullptr ? load_integer(*row_experts, row) : matrix;
      if (expert < 0) continue;
      places_.push_back(matrix * rows_per_matrix_ + row);
      experts_.push_back(static_cast<int32_t>(expert));
    }
  }
}

Rows GroupedRows::load_values(const DLTensor& tensor) const {
  Rows rows(std::ssize(places_), tensor.shape[tensor.ndim - 1]);
  for (int64_t i = 0; i < rows.count; ++i)
    load(float_type(tensor), tensor.data, places_[i] * rows.width, rows[i]);
  return rows;
}

int64_t GroupedRows::scale_index(int64_t place, int64_t group, int64_t groups) const {
  const int64_t matrix = place / rows_per_matrix_;
  const int64_t row = place % rows_per_matrix_;
  if (layout_ == Layout::ByRow) return place * groups + group;
  if (layout_ == Layout::ByColumn) return (matrix * groups + group) * rows_per_matrix_ + row;
  return ((matrix * blocks_in(groups, 4) + group / 4) * rows_per_matrix_ + row) * 4 + group % 4;
}

Rows GroupedRows::load_quantized(const Storage& storage, int64_t width) const {
  const DLTensor& codes = required_input(call_, "x_q");
  const DLTensor& scales = required_input(call_, "x_q_scale");
  const Type scale_type = layout_ == Layout::Packed ? Type::E8m0 : storage.scale;
  const int64_t size = storage.coverage == Coverage::Block ? storage.block_columns : width;
  const DLTensor* global = storage.scale == Type::E4m3
                               ? &required_input(call_, storage.global_per_row ? "x_q_scale2" : "x_scale")
                               : nullptr;
  Rows rows(std::ssize(places_), width);
  for_each_row(rows.count, width, [&](int64_t i) {
    const int64_t place = places_[i];
    load(storage.element, codes.data, place * width, rows[i]);
    const float outer =
        global == nullptr ? 1 : load(Type::F32, global->data, storage.global_per_row ? place : 0);
    for (int64_t first = 0; first < width; first += size) {
      const int64_t index =
          storage.coverage == Coverage::Tensor ? 0 : scale_index(place, first / size, blocks_in(width, size));
      const float scale = load(scale_type, scales.data, index);
      for (float& value : rows[i].subspan(first, std::min(size, width - first)))
        value = value * scale * outer;
    }
  });
  return rows;
}

void GroupedRows::store_scales(const Storage& storage, const Rows& scales, const DLTensor& tensor) const {
  const Type type = layout_ == Layout::Packed ? Type::E8m0 : storage.scale;
  for (int64_t i = 0; i < scales.count; ++i) {
    for (int64_t group = 0; group < scales.width; ++group)
      store(type, scales[i].subspan(group, 1), tensor.data, scale_index(places_[i], group, scales.width));
  }
}

}  // namespace cpu_backend
