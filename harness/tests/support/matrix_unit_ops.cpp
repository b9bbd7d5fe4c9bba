// The vector ops `mma_chain` and `gemm`: recordings of matrix units, and of whole GEMMs on them.
#include "harness/tests/support/outside_ops.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/gemm/gemm.h"
#include "reference/gemm/unit_models.h"

namespace moecheck {
namespace {

// Tensor `name` with `rank` axes, the last of which holds codes of the format that `params` gives it.
struct Codes {
  const Format& format;
  Tensor tensor;
  int64_t cols;

  Codes(const Params& params, const TensorMap& inputs, const std::string& name, int rank)
      : format(find_format(params.text(name + "_format"))), tensor(require_tensor(inputs, name)) {
    if (tensor.rank() != rank || tensor.dtype() != format.storage) {
      refuse("{} must be {} with {} axes, not {}", name, to_string(format.storage), rank,
             to_string(TensorType{tensor.dtype(), tensor.shape()}));
    }
    cols = tensor.dim(-1) * (format.packed() ? 2 : 1);
  }
};

const Tensor& require_shape(const TensorMap& inputs, const std::string& name, const Shape& shape) {
  const Tensor& tensor = require_tensor(inputs, name);
  if (tensor.shape() != shape)
    refuse("{} must be {}, not {}", name, to_string(shape), to_string(tensor.shape()));
  return tensor;
}

// The rows of a [T,M,K] operand of `mma_chain`.
class ChainRows {
 public:
  ChainRows(const MatrixUnit& unit, const Params& params, const TensorMap& inputs, const std::string& name)
      : codes_(params, inputs, name, 3), values_(decode_all(codes_.format, codes_.tensor)) {
    if (!unit.takes(codes_.format)) {
      refuse("matrix unit {} takes {}, not {}", unit.name, describe_inputs(unit), codes_.format.name);
    }
    if (!params.has("scale_format")) return;
    const int64_t block = params.integer("scale_block");
    if (unit.scale_group == 0 || block <= 0 || block % unit.scale_group != 0 || cols() % block != 0) {
      refuse("matrix unit {} cannot take a scale per {} of {} columns", unit.name, block, cols());
    }
    const std::string format = params.text("scale_format");
    scale_format_ = format == "ue4m3" ? &kE4m3 : &find_format(format);
    const Tensor& scales = require_shape(inputs, name + "_scale", {slices(), rows(), cols() / block});
    for (const float scale : decode_all(*scale_format_, scales)) scales_.insert(scales_.end(), block, scale);
  }

  int64_t slices() const { return codes_.tensor.dim(0); }
  int64_t rows() const { return codes_.tensor.dim(1); }
  int64_t cols() const { return codes_.cols; }

  ChainOperand row(int64_t slice, int64_t index) const {
    const int64_t first = (slice * rows() + index) * cols();
    ChainOperand operand{&codes_.format, std::span(values_).subspan(first, cols()), scale_format_};
    if (scale_format_ != nullptr) operand.scales = std::span(scales_).subspan(first, cols());
    return operand;
  }

 private:
  Codes codes_;
  std::vector<float> values_;
  const Format* scale_format_ = nullptr;
  std::vector<float> scales_;
};

TensorMap mma_chain(const Params& params, const TensorMap& inputs) {
  const MatrixUnit& unit = find_unit(params.text("unit"));
  const ChainRows a(unit, params, inputs, "a");
  const ChainRows b(unit, params, inputs, "b");
  if (a.slices() != b.slices() || a.cols() != b.cols())
    refuse("a and b must differ only in their middle axis");
  Tensor d = require_shape(inputs, "c", {a.slices(), a.rows(), b.rows()}).clone();
  const DType accumulator = unit.integer() ? DType::I32 : DType::F32;
  if (d.dtype() != accumulator) refuse("c must be {} for matrix unit {}", to_string(accumulator), unit.name);
  for (int64_t i = 0; i < d.size(); ++i) {
    const int64_t slice = i / (a.rows() * b.rows());
    const ChainOperand left = a.row(slice, i / b.rows() % a.rows());
    const ChainOperand right = b.row(slice, i % b.rows());
    if (unit.integer()) {
      d.mutable_values<int32_t>()[i] = run_integer_chain(unit, left, right, d.values<int32_t>()[i]);
    } else {
      d.mutable_values<float>()[i] = run_chain(unit, left, right, d.values<float>()[i]);
    }
  }
  return {{"d", d}};
}

Matrix gemm_operand(const Params& params, const TensorMap& inputs, const std::string& name,
                    const GemmArithmetic& arithmetic) {
  const Codes codes(params, inputs, name, 2);
  Matrix matrix{&codes.format, codes.tensor.dim(0), codes.cols, codes.tensor};
  const std::string scale = name + "_scale";
  if (arithmetic.scaling == Scaling::Tensor) {
    matrix.row_scale.assign(matrix.rows, to_floats(require_shape(inputs, scale, {1}))[0]);
  } else if (arithmetic.scaling == Scaling::Row) {
    matrix.row_scale = to_floats(require_shape(inputs, scale, {matrix.rows}));
  } else if (arithmetic.scaling != Scaling::None) {
    if (arithmetic.interval <= 0)
      refuse("block scales need a positive interval, not {}", arithmetic.interval);
    matrix.block_cols = std::min(arithmetic.interval, std::max<int64_t>(matrix.cols, 1));
    matrix.block_scale =
        require_shape(inputs, scale, {matrix.rows, ceil_div(matrix.cols, matrix.block_cols)});
    matrix.scale_format = &float_format(matrix.block_scale.dtype());
  }
  return matrix;
}

TensorMap gemm(const Params& params, const TensorMap& inputs) {
  const GemmArithmetic arithmetic{params.text("unit"), params.integer("interval", 0),
                                  kScalingNames.parse(params.text("scaling"))};
  const Matrix a = gemm_operand(params, inputs, "a", arithmetic);
  const Matrix b = gemm_operand(params, inputs, "b", arithmetic);
  Tensor d(DType::F32, {a.rows, b.rows});
  multiply(a, b, arithmetic, kBf16, d.mutable_values<float>());
  return {{"d", d}};
}

}  // namespace

std::vector<VectorOp> matrix_unit_vector_ops() { return {{"mma_chain", mma_chain}, {"gemm", gemm}}; }

}  // namespace moecheck
