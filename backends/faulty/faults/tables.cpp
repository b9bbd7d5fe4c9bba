#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {

void truncate_all(const Format& format, std::span<float> values) {
  for (float& value : values)
    value = decode(format, encode(format, value, Overflow::InfinityOrNan, Rounding::TowardZero));
}

void change_codes(Matrix& matrix, const std::function<void(std::span<float>)>& change) {
  std::vector<float> codes = decode_all(*matrix.format, matrix.codes);
  change(codes);
  matrix.codes =
      encode_all(*matrix.format, {matrix.rows, std::ssize(codes) / matrix.rows}, codes, Overflow::Saturate);
}

void change_block_scales(Matrix& matrix, const std::function<void(std::span<float>)>& change) {
  std::vector<float> scales = decode_all(*matrix.scale_format, matrix.block_scale);
  change(scales);
  matrix.block_scale =
      encode_all(*matrix.scale_format, matrix.block_scale.shape(), scales, Overflow::Saturate);
}

void store_out(const Call& call, TensorMap& outputs, const std::function<void(std::span<float>)>& change) {
  Tensor& out = outputs.at("out");
  std::vector<float> values = to_floats(out);
  change(values);
  out = encode_all(*call.scheme.dtype, out.shape(), values);
}

void change_experts(Problem& problem, const std::function<void(const std::string&, Tensor&)>& change) {
  TensorMap tensors = stack_experts(*problem.experts);
  for (auto& [name, tensor] : tensors) {
    tensor = tensor.clone();
    change(name, tensor);
  }
  problem.experts = stacked_experts(std::move(tensors));
}

std::vector<float> partial_product(const Call& call, const Product& product, int64_t begin, int64_t end) {
  const auto columns = [&](const Matrix& matrix) {
    std::vector<float> row(matrix.cols);
    std::vector<float> kept;
    for (int64_t r = 0; r < matrix.rows; ++r) {
      dequantize_row(matrix, r, row);
      kept.insert(kept.end(), row.begin() + begin, row.begin() + end);
    }
    return dense_matrix(f32_tensor({matrix.rows, end - begin}, kept));
  };
  return plain_product(call, {product.half, columns(product.a), columns(product.b), {}});
}

void add_bias(const Product& product, std::span<float> result) {
  for (size_t i = 0; i < result.size() && !product.bias.empty(); ++i)
    result[i] += product.bias[i % product.bias.size()];
}

}  // namespace moecheck::faulty
