#include "reference/layouts/index_map.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>

#include "reference/core/error.h"

namespace moecheck {
namespace {

struct ByteAxis {
  int64_t extent;
  int64_t from_stride;
  int64_t to_stride;
};

template <int64_t Bytes>
void copy_short_runs(const ByteAxis& axis, const std::byte* from, std::byte* to) {
  for (int64_t i = 0; i < axis.extent; ++i)
    std::memcpy(to + i * axis.to_stride, from + i * axis.from_stride, Bytes);
}

void copy_runs(std::span<const ByteAxis> axes, int64_t run, const std::byte* from, std::byte* to) {
  if (axes.empty()) {
    std::memcpy(to, from, run);
    return;
  }
  const ByteAxis axis = axes.front();
  if (axes.size() == 1 && run == 1) return copy_short_runs<1>(axis, from, to);
  if (axes.size() == 1 && run == 4) return copy_short_runs<4>(axis, from, to);
  if (axes.size() == 1 && run == 16) return copy_short_runs<16>(axis, from, to);
  for (int64_t i = 0; i < axis.extent; ++i) {
    copy_runs(axes.subspan(1), run, from + i * axis.from_stride, to + i * axis.to_stride);
  }
}

void require_shape(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() != shape) {
    refuse("this layout needs a tensor of shape {}, not {}", to_string(shape), to_string(tensor.shape()));
  }
}

}  // namespace

int64_t IndexMap::extent(int axis_from_end) const {
  if (shape_.size() < 2) refuse("a layout needs at least two axes, not the shape {}", to_string(shape_));
  return shape_.end()[axis_from_end];
}

int64_t IndexMap::matrix_count() const {
  return rows() * cols() == 0 ? 0 : element_count(shape_) / (rows() * cols());
}

IndexMap& IndexMap::reshape(Shape shape) {
  if (element_count(shape) != element_count(shape_))
    throw std::logic_error("IndexMap: a reshape changes the size");
  shape_ = std::move(shape);
  return *this;
}

IndexMap& IndexMap::reshape_matrices(const Shape& shape) {
  if (element_count(shape) != rows() * cols()) throw std::logic_error("IndexMap: a reshape changes the size");
  shape_.resize(shape_.size() - 2);
  shape_.insert(shape_.end(), shape.begin(), shape.end());
  return *this;
}

IndexMap& IndexMap::permute(const Shape& split, const std::vector<int>& order) {
  const int64_t size = rows() * cols();
  if (element_count(split) != size || order.size() != split.size()) {
    throw std::logic_error("IndexMap: the split does not fit the matrix");
  }
  Shape input_strides(split.size(), 1);
  for (size_t axis = split.size() - 1; axis > 0; --axis)
    input_strides[axis - 1] = input_strides[axis] * split[axis];
  std::vector<Axis> axes(order.size() + 1, {matrix_count(), size, size});
  int64_t output_stride = 1;
  for (size_t position = order.size(); position > 0; --position) {
    const int axis = order[position - 1];
    axes[position] = {split.at(axis), input_strides.at(axis), output_stride};
    output_stride *= split[axis];
  }
  steps_.push_back({std::move(axes), 0, element_count(shape_), element_count(shape_)});
  return *this;
}

IndexMap& IndexMap::reverse(int64_t parts) {
  const int64_t size = rows() * cols();
  if (size % parts != 0) throw std::logic_error("IndexMap: the parts do not fit the matrix");
  const int64_t run = size / parts;
  steps_.push_back({{{matrix_count(), size, size}, {parts, -run, run}, {run, 1, 1}},
                    size - run,
                    element_count(shape_),
                    element_count(shape_)});
  return *this;
}

IndexMap& IndexMap::pad(int64_t rows, int64_t cols, uint8_t fill) {
  const int64_t old_rows = this->rows();
  const int64_t old_cols = this->cols();
  if (rows < old_rows || cols < old_cols) throw std::logic_error("IndexMap: padding cannot shrink a matrix");
  if (rows == old_rows && cols == old_cols) return *this;
  Shape padded = shape_;
  padded.end()[-2] = rows;
  padded.back() = cols;
  const int64_t padded_size = element_count(padded);
  steps_.push_back(
      {{{matrix_count(), old_rows * old_cols, rows * cols}, {old_rows, old_cols, cols}, {old_cols, 1, 1}},
       0,
       element_count(shape_),
       padded_size,
       fill});
  shape_ = std::move(padded);
  return *this;
}

Tensor IndexMap::run(const Step& step, const Tensor& source, bool forward) {
  Tensor result = Tensor::uninitialized(source.dtype(), {forward ? step.output_size : step.input_size});
  if (result.size() > source.size()) std::ranges::fill(result.mutable_bytes(), std::byte{step.fill});
  if (step.input_size == 0) return result;
  const auto width = static_cast<int64_t>(byte_width(source.dtype()));
  std::vector<ByteAxis> axes;
  for (const Axis& axis : step.axes) {
    if (axis.extent == 1) continue;
    axes.push_back({axis.extent, axis.input_stride * width, axis.output_stride * width});
    if (!forward) std::swap(axes.back().from_stride, axes.back().to_stride);
  }
  int64_t run = width;
  for (; !axes.empty() && axes.back().from_stride == run && axes.back().to_stride == run; axes.pop_back()) {
    run *= axes.back().extent;
  }
  const int64_t offset = step.input_offset * width;
  copy_runs(axes, run, source.bytes().data() + (forward ? offset : 0),
            result.mutable_bytes().data() + (forward ? 0 : offset));
  return result;
}

Tensor IndexMap::apply(const Tensor& input) const {
  require_shape(input, input_);
  Tensor tensor = input;
  for (const Step& step : steps_) tensor = run(step, tensor, true);
  return tensor.reshaped(shape_);
}

Tensor IndexMap::invert(const Tensor& output) const {
  require_shape(output, shape_);
  Tensor tensor = output;
  for (size_t step = steps_.size(); step > 0; --step) tensor = run(steps_[step - 1], tensor, false);
  return tensor.reshaped(input_);
}

}  // namespace moecheck
