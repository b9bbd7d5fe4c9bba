#include "cases/checkpoints/stored_experts.h"

#include <algorithm>
#include <cmath>

#include "cases/checkpoints/integer_linear.h"
#include "cases/checkpoints/module_names.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

Mlp find_mlp(WeightFiles& files, const ModelConfig& config, const LinearFormat& declared,
             const std::string& module, const std::vector<std::string>& projections, int64_t hidden,
             int64_t width) {
  const auto find = [&](size_t projection, int64_t rows, int64_t cols) {
    const std::string name = fmt::format("{}.{}", module, projections.at(projection));
    if (is_integer_linear(files, name, cols, declared))
      return find_integer_linear(files, name, rows, cols, declared, *config.model.dtype);
    return find_linear(module_source(files, name), rows, cols, declared);
  };
  if (!config.model.activation.gated) return {std::nullopt, find(1, width, hidden), find(2, hidden, width)};
  if (projections.at(0) == projections.at(1))
    return {std::nullopt, find(1, 2 * width, hidden), find(2, hidden, width)};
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
  if (mlp.up.scheme == "nvfp4" || std::fabs(*mlp.first().input_scale - *mlp.up.input_scale) <= kTolerance)
    return;
  refuse(
      "the input scales of '{}' ({}) and '{}' ({}) differ, but one GEMM computes both; calibrate them "
      "together, or set activation_scheme to dynamic and drop them",
      printable(mlp.first().module), *mlp.first().input_scale, printable(mlp.up.module), *mlp.up.input_scale);
}

// `tensor_scale` is the suffix that a per-tensor or global scale takes.
TensorMap read_mlp(const Mlp& mlp, const TensorTypes& types, const std::string& tensor_scale) {
  TensorMap tensors;
  const auto add = [&](const std::string& suffix, Tensor (Linear::*read)() const) {
    const Tensor up = (mlp.up.*read)();
    if (!up) return;
    tensors["w13" + suffix] = mlp.gate ? stack_rows((*mlp.gate.*read)(), up) : up;
    tensors["w2" + suffix] = (mlp.down.*read)();
  };
  add("", &Linear::read_codes);
  add("_scale", &Linear::read_scale);
  add("_zero", &Linear::read_zero_points);
  if (mlp.up.tensor_scale) {
    const std::array halves{*mlp.first().tensor_scale, *mlp.up.tensor_scale};
    const Shape& shape = types.at("w13" + tensor_scale).shape;
    tensors["w13" + tensor_scale] = f32_tensor(shape, std::span(halves).first(element_count(shape)));
    tensors["w2" + tensor_scale] = f32_tensor({}, std::span(&*mlp.down.tensor_scale, 1));
  }
  return tensors;
}

}  // namespace

StoredExperts store_mlps(std::vector<Mlp> mlps, bool gated) {
  const Linear first = mlps.front().first();
  const int64_t width = mlps.front().down.cols;
  const Quantization weights = first.weights();
  if (gated && weights.block_rows > 1 && width % weights.block_rows != 0) {
    refuse(
        "'{}' has {} rows, so gate and up would share a scale block once fused; that needs a multiple of {}",
        printable(first.module), width, weights.block_rows);
  }
  StoredExperts experts{.scheme = first.scheme, .module = first.module};
  TensorTypes types = expert_types(weights, first.cols, width, gated);
  if (!first.zero_points)
    std::erase_if(types, [](const auto& type) { return type.first.ends_with("_zero"); });
  const std::string tensor_scale = weights.global_scale ? "_scale2" : "_scale";
  for (const Mlp& mlp : mlps) {
    for (const Linear* linear : {&mlp.first(), &mlp.up, &mlp.down}) check_alike(first, *linear);
    if (mlp.first().tensor_scale != mlp.up.tensor_scale) types["w13" + tensor_scale].shape = {2};
    if (!first.input_scale) continue;
    check_one_input(mlp);
    experts.x_scale = std::max({experts.x_scale.value_or(0), *mlp.first().input_scale, *mlp.up.input_scale});
    experts.act_scale = std::max(experts.act_scale.value_or(0), *mlp.down.input_scale);
  }
  const int64_t count = std::ssize(mlps);
  experts.store =
      computed_experts(count, types, [mlps = std::move(mlps), types, tensor_scale](int64_t index) {
        return read_mlp(mlps.at(index), types, tensor_scale);
      });
  return experts;
}

StoredExperts find_routed_experts(WeightFiles& files, const ModelConfig& config, const std::string& block,
                                  const LinearFormat& declared) {
  if (std::optional<StoredExperts> fused = find_fused_experts(files, config, block, declared))
    return *std::move(fused);
  if (config.model.expert_biases)
    refuse("the tensor '{}{}' is missing; experts with biases must be fused", printable(block),
           config.family->fused_tensors.at(0));
  std::vector<Mlp> mlps;
  mlps.reserve(config.model.experts);
  for (int64_t expert = 0; expert < config.model.experts; ++expert) {
    mlps.push_back(find_mlp(
        files, config, declared, fmt::format("{}{}.{}", block, config.family->experts_module, expert),
        config.family->projections, routed_hidden(config.model), config.model.intermediate));
  }
  return store_mlps(std::move(mlps), config.model.activation.gated);
}

StoredExperts find_shared_expert(WeightFiles& files, const ModelConfig& config, const std::string& block,
                                 const LinearFormat& declared) {
  const std::string module = part_of_block(block, config.family->shared_module);
  return store_mlps({find_mlp(files, config, declared, module, config.family->shared_projections,
                              config.model.hidden, config.model.shared_intermediate)},
                    config.model.activation.gated);
}

Tensor stack_rows(const Tensor& top, const Tensor& bottom) {
  Shape shape = top.shape();
  shape[0] *= 2;
  Tensor both = Tensor::uninitialized(top.dtype(), shape);
  std::ranges::copy(bottom.bytes(), std::ranges::copy(top.bytes(), both.mutable_bytes().begin()).out);
  return both;
}

TensorTypes expert_types(const Quantization& weights, int64_t hidden, int64_t intermediate, bool gated) {
  TensorTypes types = weight_types("w13", weights, (gated ? 2 : 1) * intermediate, hidden);
  types.merge(weight_types("w2", weights, hidden, intermediate));
  return types;
}

}  // namespace moecheck
