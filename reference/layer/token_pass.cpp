#include "reference/layer/token_pass.h"

#include <cmath>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

struct TokenPass {
  void operator()(const step::Round& step) {
    if (step.rounds) round_all(dtype, values);
  }

  void operator()(const step::Scale& step) {
    for (float& value : values) value *= step.factor;
  }

  void operator()(const step::Project& step) {
    values = project({.gemm = step.gemm, .dtype = &dtype}, dense_matrix(encode_all(dtype, shape, values)),
                     step.matrix, step.bias, {});
    shape[1] = step.matrix.rows;
  }

  void operator()(const step::Normalize& step) {
    for (int64_t first = 0; first < std::ssize(values); first += shape[1]) {
      const std::span<float> row = std::span(values).subspan(first, shape[1]);
      double squares = 0;
      for (const double value : row) squares += value * value;
      double root = std::sqrt(squares / static_cast<double>(row.size()) + step.eps);
      if (step.rounds_root) root = static_cast<float>(root);
      for (float& value : row) value = static_cast<float>(value / root);
    }
  }

  void operator()(const step::ScaleColumns& step) {
    for (size_t i = 0; i < values.size(); ++i) values[i] *= step.factors[i % step.factors.size()];
  }

  void operator()(const step::Transmit& step) {
    values = to_floats(dequantize(step.quantizer(encode_all(dtype, shape, values))));
    round_all(dtype, values);
  }

  const Format& dtype;
  Shape shape;
  std::vector<float> values;
};

}  // namespace

Tensor run_token_steps(std::span<const TokenStep> steps, const Format& dtype, const Tensor& rows) {
  TokenPass pass{dtype, rows.shape(), to_floats(rows)};
  for (const TokenStep& next : steps) std::visit(pass, next);
  return f32_tensor(pass.shape, pass.values);
}

}  // namespace moecheck
