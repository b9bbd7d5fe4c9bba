#pragma once

#include "scheme.h"

namespace cpu_backend {

// The inputs NAME, NAME_scale, NAME_scale2 and NAME_zero: one matrix, or one for each expert.
class Operand {
 public:
  Operand(const Call& call, const std::string& name, const Storage& storage, int64_t columns);

  int64_t rows() const { return rows_; }
  // Whole rows from `first_row`, as many as `values` holds, with every scale applied.
  void dequantize(int64_t expert, int64_t first_row, std::span<float> values) const;
  // The rows in `inputs` times the transpose of `count` rows from `first_row`, on the calling thread.
  Rows product(int64_t expert, int64_t first_row, int64_t count, std::span<const float> inputs) const;

 private:
  void scale_row(int64_t expert, int64_t row, std::span<float> values) const;

  Storage storage_;
  const DLTensor& codes_;
  const DLTensor* scale_;
  const DLTensor* zero_;
  std::vector<float> global_scales_;
  int64_t experts_;
  int64_t rows_;
  int64_t columns_;
  int64_t scale_rows_ = 1;
  int64_t scale_stride_ = 1;
};

}  // namespace cpu_backend
