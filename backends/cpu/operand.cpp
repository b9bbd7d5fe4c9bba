#include "operand.h"

#include <algorithm>

#include "product.h"
#include "wide_loops.h"

namespace cpu_backend {

namespace {

// `zeros` may be null.
WIDE_LOOPS void scale_blocks(std::span<float> values, size_t block_size, std::span<const float> scales,
                             float global, const uint8_t* zeros, float usual_zero) {
  for (size_t block = 0; block < scales.size(); ++block) {
    const float zero = zeros != nullptr ? static_cast<float>(zeros[block]) : usual_zero;
    const float scale = scales[block];
    const size_t begin = block * block_size;
    for (float& value : values.subspan(begin, std::min(block_size, values.size() - begin)))
      value = (value - zero) * scale * global;
  }
}

}  // namespace

Operand::Operand(const Call& call, const std::string& name, const Storage& storage, int64_t columns)
    : storage_(storage),
      codes_(required_input(call, name)),
      scale_(storage.coverage == Coverage::Unscaled ? nullptr : &required_input(call, name + "_scale")),
      zero_(moecheck_input(&call, (name + "_zero").c_str())),
      global_scales_(load_all(moecheck_input(&call, (name + "_scale2").c_str()))),
      experts_(codes_.ndim == 3 ? codes_.shape[0] : 1),
      rows_(codes_.shape[codes_.ndim - 2]),
      columns_(columns) {
  if (scale_ == nullptr) storage_.element = float_type(codes_);
  if (scale_ == nullptr || experts_ == 0) return;
  if (storage.coverage != Coverage::Block) storage_.block_columns = columns;
  scale_stride_ = blocks_in(columns, storage_.block_columns);
  scale_rows_ = element_count(*scale_) / experts_ / scale_stride_;
  // Two per-tensor scales are gate's and up's.
  if (storage.coverage == Coverage::Tensor) storage_.block_rows = blocks_in(rows_, scale_rows_);
  if (codes_.ndim == 2 && scale_->ndim == 2) scale_stride_ = scale_->strides[0];
}

void Operand::dequantize(int64_t expert, int64_t first_row, std::span<float> values) const {
  const bool packed = storage_.element == Type::E2m1 || storage_.element == Type::Uint4;
  const int64_t stride = codes_.strides[codes_.ndim - 2] * (packed ? 2 : 1);
  for (int64_t row = first_row; !values.empty(); ++row, values = values.subspan(columns_)) {
    load(storage_.element, codes_.data, (expert * rows_ + row) * stride, values.first(columns_));
    if (scale_ != nullptr) scale_row(expert, row, values.first(columns_));
  }
}

Rows Operand::product(int64_t expert, int64_t first_row, int64_t count, std::span<const float> inputs) const {
  thread_local std::vector<float> panel;
  if (std::ssize(panel) < count * columns_) panel.resize(count * columns_);
  dequantize(expert, first_row, std::span(panel).first(count * columns_));
  Rows result(std::ssize(inputs) / columns_, count);
  multiply({inputs.data(), panel.data(), result.values.data(), result.count, count, columns_});
  return result;
}

void Operand::scale_row(int64_t expert, int64_t row, std::span<float> values) const {
  const int64_t first_scale = (expert * scale_rows_ + row / storage_.block_rows) * scale_stride_;
  const int64_t globals = std::ssize(global_scales_) / experts_;
  const float global = globals == 0 ? 1 : global_scales_[expert * globals + row * globals / rows_];
  thread_local std::vector<float> scales;
  scales.resize(blocks_in(columns_, storage_.block_columns));
  load(storage_.scale, scale_->data, first_scale, scales);

  const uint8_t* zeros = zero_ != nullptr ? static_cast<const uint8_t*>(zero_->data) + first_scale : nullptr;
  scale_blocks(values, storage_.block_columns, scales, global, zeros,
               storage_.element == Type::Uint4 ? 8 : 0);
}

}  // namespace cpu_backend
