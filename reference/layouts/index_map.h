#pragma once

#include <cstdint>
#include <vector>

#include "reference/core/tensor.h"

namespace moecheck {

// A rearrangement of a tensor's elements, built from a few steps that can each be undone. So every map has
// its inverse, and a map is extended by adding steps. It knows shapes only, and serves any element type.
class IndexMap {
 public:
  explicit IndexMap(Shape input) : input_(input), shape_(std::move(input)) {}

  const Shape& input_shape() const { return input_; }
  const Shape& shape() const { return shape_; }  // of the result
  // The last two axes. Any before them count matrices, which the steps below treat alike.
  int64_t rows() const { return extent(-2); }
  int64_t cols() const { return extent(-1); }

  IndexMap& reshape(Shape shape);
  // Gives each matrix this shape.
  IndexMap& reshape_matrices(const Shape& shape);
  // Reads each matrix as an array of shape `split`, and writes its axes in `order`. The shape stays.
  IndexMap& permute(const Shape& split, const std::vector<int>& order);
  // Reads each matrix as `parts` equal runs, and writes them last to first.
  IndexMap& reverse(int64_t parts);
  // Grows each matrix to this size, with new bytes of `fill`.
  IndexMap& pad(int64_t rows, int64_t cols, uint8_t fill = 0);

  Tensor apply(const Tensor& input) const;
  Tensor invert(const Tensor& output) const;

 private:
  // Pairs of positions: each axis moves along the step's input and its output by these strides.
  struct Axis {
    int64_t extent;
    int64_t input_stride;
    int64_t output_stride;
  };
  struct Step {
    std::vector<Axis> axes;
    int64_t input_offset = 0;
    int64_t input_size = 0;
    int64_t output_size = 0;
    uint8_t fill = 0;
  };

  int64_t extent(int axis_from_end) const;
  int64_t matrix_count() const;
  static Tensor run(const Step& step, const Tensor& source, bool forward);

  Shape input_;
  Shape shape_;
  std::vector<Step> steps_;
};

}  // namespace moecheck
