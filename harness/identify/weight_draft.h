// A weight matrix of any scheme, written code by code.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cases/generate/random.h"
#include "reference/formats/matrix.h"

namespace moecheck {

// Codes and scales are plain numbers until write() rounds them. They start as 0 and 1.
class WeightDraft {
 public:
  WeightDraft(const Quantization& quantization, int64_t rows, int64_t cols);

  int64_t rows() const { return rows_; }
  float& code(int64_t row, int64_t col) { return codes_[row * cols_ + col]; }
  void multiply(float factor);
  void negate();

  // Rows of unit length, and biases where the layer has them.
  void fill_dense(const Random& random);
  // The row picks one column, times about `value`.
  void select(int64_t row, int64_t col, float value);
  // The row's weights add up to `value`, to about 13 bits, without the columns that are multiples of `skip`.
  void spell(int64_t row, float value, int64_t skip);
  // Against `input`, which is the same in a column and its `partner`, the products of a row are up to about
  // `top` and cancel in pairs, but for those below `level` times that.
  void fill_cancelling(const Random& random, std::span<const float> input, float top, float level,
                       const std::function<int64_t(int64_t)>& partner);

  // Adds the tensors of `types` that belong to the weight `name`, such as "w2".
  void write(const std::string& name, const TensorTypes& types, TensorMap& tensors) const;

 private:
  float& scale(int64_t row, int64_t col) { return scales_[row / block_rows_ * blocks_ + col / block_cols_]; }
  float largest_code() const;
  void draw_mirrored_scales(const Random& random);

  Quantization quantization_;
  int64_t rows_;
  int64_t cols_;
  int64_t block_rows_;
  int64_t block_cols_;
  int64_t blocks_;  // in a row
  std::vector<float> codes_;
  std::vector<float> scales_;
  std::vector<float> bias_;
  float global_scale_ = 1;
};

// How many binades the values of a format can usefully spread over.
int useful_binades(const Format& format);
// Draws a value of either sign and below 1, spread evenly over so many binades.
float spread_value(const Random& random, int64_t index, int binades);
float power_of_two_above(float value);

}  // namespace moecheck
