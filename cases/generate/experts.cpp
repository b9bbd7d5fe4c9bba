// From recipes to stored tensors.
#include <algorithm>

#include "cases/generate/recipe.h"
#include "reference/core/parallel.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

constexpr int64_t kRowsPerTask = 128;

// Writes one matrix's window, from the row `top` of the tensors down.
class MatrixWriter {
 public:
  MatrixWriter(const Quantization& quantization, const Window& window, const std::string& name,
               const TensorMap& tensors)
      : quantization_(quantization),
        window_(window),
        first_block_(quantization.blocked() ? window.first_col / quantization.block_cols : 0),
        blocks_(quantization.blocked() ? ceil_div(window.cols, quantization.block_cols) : 1),
        codes_(bytes_of(tensors, name)),
        scales_(quantization.per_tensor() ? nullptr : bytes_of(tensors, name + "_scale")),
        zeros_(bytes_of(tensors, name + "_zero")) {}

  void write_rows(const MatrixRecipe& matrix, int64_t top, int64_t begin, int64_t end) const {
    const int64_t row_bytes = stored_bytes(*quantization_.element, window_.cols);
    std::vector<float> scales(blocks_);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = window_.first_row + i;
      matrix.codes(row, window_.first_col, window_.cols, codes_ + (top + i) * row_bytes);
      if (scales_ == nullptr || i % quantization_.block_rows != 0) continue;
      const int64_t offset = (top + i) / quantization_.block_rows * blocks_;
      matrix.scales(row, first_block_, scales);
      encode_run(*quantization_.scale, scales, scales_ + stored_bytes(*quantization_.scale, offset),
                 Overflow::Saturate);
      for (int64_t block = 0; block < blocks_ && zeros_ != nullptr; ++block) {
        zeros_[offset + block] = std::byte{matrix.zero_point(row, first_block_ + block)};
      }
    }
  }

 private:
  static std::byte* bytes_of(const TensorMap& tensors, const std::string& name) {
    Tensor tensor = find_tensor(tensors, name);
    return tensor ? tensor.mutable_bytes().data() : nullptr;
  }

  Quantization quantization_;
  Window window_;
  int64_t first_block_;
  int64_t blocks_;
  std::byte* codes_;
  std::byte* scales_;
  std::byte* zeros_;
};

// The stored form of one expert, routed or shared, on one tensor-parallel rank.
struct ExpertShape {
  std::string prefix;
  Quantization weights;
  int64_t first_channel = 0;
  int64_t channels = 0;
};

TensorTypes expert_types(const CaseLine& line, const ExpertShape& shape) {
  const int64_t rows = shape.channels * (line.activation.gated ? 2 : 1);
  TensorTypes types = weight_types(shape.prefix + "w13", shape.weights, rows, line.hidden);
  for (auto& [name, type] : types) {
    if (type.shape.empty() && line.split_scales) type.shape = {2};
  }
  types.merge(weight_types(shape.prefix + "w2", shape.weights, line.hidden, shape.channels));
  std::erase_if(types,
                [&](const auto& entry) { return entry.first.ends_with("_zero") && !line.zero_points; });
  if (line.expert_bias && shape.prefix.empty()) {
    types["b13"] = {DType::F32, {rows}};
    types["b2"] = {DType::F32, {line.hidden}};
  }
  return types;
}

void write_biases(std::span<const MatrixRecipe* const> matrices, const Window& window, Tensor biases) {
  if (!biases) return;
  float* next = biases.mutable_values<float>().data();
  for (const MatrixRecipe* matrix : matrices) {
    for (int64_t i = 0; i < window.rows; ++i) *next++ = matrix->bias(window.first_row + i);
  }
}

TensorMap generate_expert(const CaseLine& line, const LayerRecipe& recipe, const ExpertShape& shape,
                          int64_t id) {
  TensorMap tensors = allocate_tensors(expert_types(line, shape));
  const auto gate = recipe.matrix(id, Part::Gate);
  const auto up = recipe.matrix(id, Part::Up);
  const auto down = recipe.matrix(id, Part::Down);
  std::vector<const MatrixRecipe*> first{gate.get()};
  if (line.activation.gated) first.push_back(up.get());
  const std::array<const MatrixRecipe*, 1> second{down.get()};
  const Window rows{shape.first_channel, shape.channels, 0, line.hidden};
  const Window cols{0, line.hidden, shape.first_channel, shape.channels};
  write_matrices(first, shape.weights, rows, shape.prefix + "w13", tensors);
  write_matrices(second, shape.weights, cols, shape.prefix + "w2", tensors);
  if (line.negative_scales && shape.weights.zero_point) {
    const Random random = weight_stream(line)[id];
    negate_some_scales(random.of("w13"), rows, shape.weights, tensors.at(shape.prefix + "w13_scale"));
    negate_some_scales(random.of("w2"), cols, shape.weights, tensors.at(shape.prefix + "w2_scale"));
  }
  write_biases(first, rows, find_tensor(tensors, "b13"));
  write_biases(second, cols, find_tensor(tensors, "b2"));
  if (shape.first_channel > 0 && tensors.contains("b2")) tensors["b2"] = Tensor(DType::F32, {line.hidden});
  return tensors;
}

class GeneratedExperts final : public ExpertStore {
 public:
  GeneratedExperts(const CaseLine& line, std::shared_ptr<const LayerRecipe> recipe, Rank tp, Rank ep)
      : line_(line),
        recipe_(std::move(recipe)),
        shape_{"", line.scheme.weights, line.intermediate / tp.size * tp.index, line.intermediate / tp.size} {
    const std::vector<int64_t> local = to_integers(make_expert_map(line.experts, ep, line.placement));
    for (int64_t id = 0; id < line.experts; ++id) {
      if (local[id] >= 0) ids_.push_back(id);
    }
  }

  int64_t count() const override { return std::ssize(ids_); }
  TensorTypes types() const override { return expert_types(line_, shape_); }
  TensorMap expert(int64_t local_index) const override {
    return generate_expert(line_, *recipe_, shape_, ids_.at(local_index));
  }

 private:
  CaseLine line_;
  std::shared_ptr<const LayerRecipe> recipe_;
  ExpertShape shape_;
  std::vector<int64_t> ids_;
};

}  // namespace

void negate_some_scales(Random random, const Window& window, const Quantization& quantization,
                        Tensor scales) {
  const int64_t blocks = scales.dim(1);
  const std::span<std::byte> bytes = scales.mutable_bytes();
  for (int64_t i = 0; i < scales.size(); ++i) {
    const Random row =
        random.of("negative")[i / blocks / window.rows][window.first_row + i / blocks % window.rows];
    if (row.one_in(window.first_col / quantization.block_cols + i % blocks, 2))
      bytes[2 * i + 1] ^= std::byte{0x80};
  }
}

TensorMap allocate_tensors(const TensorTypes& types) {
  TensorMap tensors;
  for (const auto& [name, type] : types) tensors[name] = Tensor::uninitialized(type.dtype, type.shape);
  return tensors;
}

void write_matrices(std::span<const MatrixRecipe* const> matrices, const Quantization& quantization,
                    const Window& window, const std::string& name, const TensorMap& tensors) {
  const MatrixWriter writer(quantization, window, name, tensors);
  const int64_t tasks = ceil_div(window.rows, kRowsPerTask);
  parallel_for(std::ssize(matrices) * tasks, [&](int64_t task) {
    const int64_t begin = task % tasks * kRowsPerTask;
    writer.write_rows(*matrices[task / tasks], task / tasks * window.rows, begin,
                      std::min(begin + kRowsPerTask, window.rows));
  });
  if (!quantization.per_tensor() && !quantization.global_scale) return;
  Tensor scale = require_tensor(tensors, name + (quantization.global_scale ? "_scale2" : "_scale"));
  for (int64_t i = 0; i < scale.size(); ++i) {
    // Neighbouring rows differ by a power of two, which keeps a lattice exact.
    scale.mutable_values<float>()[i] = quantization.global_per_row
                                           ? matrices[0]->tensor_scale() / static_cast<float>(1 << i % 3)
                                           : matrices[i]->tensor_scale();
  }
}

std::shared_ptr<const ExpertStore> generated_experts(const CaseLine& line,
                                                     std::shared_ptr<const LayerRecipe> recipe, Rank tp,
                                                     Rank ep) {
  return std::make_shared<GeneratedExperts>(line, std::move(recipe), tp, ep);
}

TensorMap generate_shared_expert(const CaseLine& line, const LayerRecipe& recipe) {
  const ExpertShape shape{"shared_", shared_scheme_of(line)->weights, 0, shared_width(line)};
  TensorMap tensors = generate_expert(line, recipe, shape, line.experts);
  if (line.shared == SharedExpert::Gated) {
    tensors["shared_gate"] = encode_all(*line.scheme.dtype, {1, line.hidden}, recipe.shared_gate());
  }
  return tensors;
}

}  // namespace moecheck
