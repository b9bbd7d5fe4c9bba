#include "cases/checkpoints/stored_experts.h"

#include <algorithm>
#include <cmath>

#include "cases/checkpoints/linear.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

class LazyExperts final : public ExpertStore {
 public:
  LazyExperts(int64_t count, TensorTypes types, std::function<TensorMap(int64_t)> read)
      : count_(count), types_(std::move(types)), read_(std::move(read)) {}

  int64_t count() const override { return count_; }
  TensorTypes types() const override { return types_; }
  TensorMap expert(int64_t local_index) const override { return read_(local_index); }

 private:
  int64_t count_;
  TensorTypes types_;
  std::function<TensorMap(int64_t)> read_;
};

struct Mlp {
  Linear gate;
  Linear up;
  Linear down;
};

Mlp find_mlp(WeightFiles& files, const ModelConfig& config, const std::string& module,
             const std::vector<std::string>& projections, int64_t width) {
  const auto find = [&](size_t projection, int64_t rows, int64_t cols) {
    return find_linear(files, fmt::format("{}.{}", module, projections.at(projection)), rows, cols);
  };
  const int64_t hidden = config.model.hidden;
  return {find(0, width, hidden), find(1, width, hidden), find(2, hidden, width)};
}

void check_alike(const Linear& first, const Linear& other) {
  if (other.scheme != first.scheme) {
    refuse(
        "'{}' is stored as {} but '{}' as {}; a fused layer needs one scheme for all of them, so try another "
        "--layer",
        printable(first.module), first.scheme, printable(other.module), other.scheme);
  }
  if (other.input_scale.has_value() != first.input_scale.has_value()) {
    refuse("only one of '{}' and '{}' has an input scale; static scales need one for every projection",
           printable(first.module), printable(other.module));
  }
}

// vLLM and SGLang refuse the same. Their NVFP4 loaders take the larger scale instead.
void check_one_input(const Mlp& mlp) {
  constexpr float kTolerance = 1e-5F;
  if (mlp.gate.scheme == "nvfp4" || std::fabs(*mlp.gate.input_scale - *mlp.up.input_scale) <= kTolerance)
    return;
  refuse(
      "the input scales of '{}' ({}) and '{}' ({}) differ, but one GEMM computes both; calibrate them "
      "together, or set activation_scheme to dynamic and drop them",
      printable(mlp.gate.module), *mlp.gate.input_scale, printable(mlp.up.module), *mlp.up.input_scale);
}

Tensor stack_rows(const Tensor& top, const Tensor& bottom) {
  Shape shape = top.shape();
  shape[0] *= 2;
  Tensor both = Tensor::uninitialized(top.dtype(), shape);
  std::ranges::copy(bottom.bytes(), std::ranges::copy(top.bytes(), both.mutable_bytes().begin()).out);
  return both;
}

// `tensor_scale` is the suffix that a per-tensor or global scale takes.
TensorMap read_mlp(const Mlp& mlp, const TensorTypes& types, const std::string& tensor_scale) {
  TensorMap tensors{{"w13", stack_rows(mlp.gate.read_codes(), mlp.up.read_codes())},
                    {"w2", mlp.down.read_codes()}};
  if (mlp.gate.scale) {
    tensors["w13_scale"] = stack_rows(mlp.gate.read_scale(), mlp.up.read_scale());
    tensors["w2_scale"] = mlp.down.read_scale();
  }
  if (mlp.gate.tensor_scale) {
    const std::array halves{*mlp.gate.tensor_scale, *mlp.up.tensor_scale};
    const Shape& shape = types.at("w13" + tensor_scale).shape;
    tensors["w13" + tensor_scale] = f32_tensor(shape, std::span(halves).first(element_count(shape)));
    tensors["w2" + tensor_scale] = f32_tensor({}, std::span(&*mlp.down.tensor_scale, 1));
  }
  return tensors;
}

StoredExperts store_mlps(std::vector<Mlp> mlps) {
  const Linear first = mlps.front().gate;
  const Quantization weights = find_scheme(first.scheme).weights;
  if (weights.block_rows > 1 && first.rows % weights.block_rows != 0) {
    refuse(
        "'{}' has {} rows, so gate and up would share a scale block once fused; that needs a multiple of {}",
        printable(first.module), first.rows, weights.block_rows);
  }
  StoredExperts experts{.scheme = first.scheme, .module = first.module};
  TensorTypes types = expert_types(weights, first.cols, first.rows);
  const std::string tensor_scale = weights.global_scale ? "_scale2" : "_scale";
  for (const Mlp& mlp : mlps) {
    for (const Linear* linear : {&mlp.gate, &mlp.up, &mlp.down}) check_alike(first, *linear);
    if (mlp.gate.tensor_scale != mlp.up.tensor_scale) types["w13" + tensor_scale].shape = {2};
    if (!first.input_scale) continue;
    check_one_input(mlp);
    experts.x_scale = std::max({experts.x_scale.value_or(0), *mlp.gate.input_scale, *mlp.up.input_scale});
    experts.act_scale = std::max(experts.act_scale.value_or(0), *mlp.down.input_scale);
  }
  const int64_t count = std::ssize(mlps);
  experts.store = lazy_experts(count, types, [mlps = std::move(mlps), types, tensor_scale](int64_t index) {
    return read_mlp(mlps.at(index), types, tensor_scale);
  });
  return experts;
}

}  // namespace

StoredExperts find_routed_experts(WeightFiles& files, const ModelConfig& config, const std::string& block) {
  if (std::optional<StoredExperts> fused = find_fused_experts(files, config, block)) return *std::move(fused);
  if (config.model.expert_biases)
    refuse("the tensor '{}{}' is missing; experts with biases must be fused", printable(block),
           config.family->fused_tensors.at(0));
  std::vector<Mlp> mlps;
  mlps.reserve(config.model.experts);
  for (int64_t expert = 0; expert < config.model.experts; ++expert) {
    mlps.push_back(find_mlp(files, config, fmt::format("{}experts.{}", block, expert),
                            config.family->projections, config.model.intermediate));
  }
  return store_mlps(std::move(mlps));
}

StoredExperts find_shared_expert(WeightFiles& files, const ModelConfig& config, const std::string& block) {
  const std::string module = block + config.family->shared_module;
  return store_mlps(
      {find_mlp(files, config, module, config.family->shared_projections, config.model.shared_intermediate)});
}

TensorTypes expert_types(const Quantization& weights, int64_t hidden, int64_t intermediate) {
  TensorTypes types = weight_types("w13", weights, 2 * intermediate, hidden);
  types.merge(weight_types("w2", weights, hidden, intermediate));
  return types;
}

std::shared_ptr<const ExpertStore> lazy_experts(int64_t count, TensorTypes types,
                                                std::function<TensorMap(int64_t)> read) {
  return std::make_shared<LazyExperts>(count, std::move(types), std::move(read));
}

}  // namespace moecheck
