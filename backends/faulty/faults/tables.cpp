#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {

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
