#include "reference/layer/loader.h"

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/routes.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

constexpr float kLargestInt4 = 8;  // in magnitude

// Each row's group scales become FP8 under a scale of the row, and each code times its scale becomes FP8.
Matrix through_fp8_table(const Matrix& matrix, const Quantization& target) {
  const Format& fp8 = *target.element;
  // The loader runs torch code on the GPU, which multiplies by the reciprocal of a constant.
  const Matrix scales = quantize(matrix.block_scale, target, "vllm_native_token/scale=multiply");
  std::vector<float> factors = decode_all(fp8, scales.codes);
  for (float& factor : factors) factor = round_to(fp8, factor / kLargestInt4);
  Matrix products = matrix;
  products.scale_format = &kF32;
  products.block_scale = f32_tensor(matrix.block_scale.shape(), factors);
  const Tensor values = dequantize(products);
  Matrix result{&fp8, matrix.rows, matrix.cols, encode_all(fp8, values.shape(), values.values<float>())};
  for (const float scale : scales.row_scale) result.row_scale.push_back(scale * kLargestInt4);
  return result;
}

Scheme loaded_scheme(const Scheme& scheme, const std::string& w_quant) {
  if (w_quant != kFp8Table) return scheme;
  if (!takes_fp8_table(scheme))
    refuse("w_quant {} needs INT4 weights and FP8 activations, not {}", kFp8Table, scheme.name);
  return find_scheme(fmt::format("fp8_channel_{}", activation_format_name(scheme)), {.dtype = scheme.dtype});
}

// `tensors`, with those that hold the expert's two matrices replaced.
TensorMap requantized(const LayerSpec& spec, const std::string& w_quant, bool shared, TensorMap tensors) {
  const Expert expert = read_expert(spec, tensors, shared);
  const Quantization target = loaded_scheme(spec.scheme, w_quant).weights;
  for (const auto& [bare_name, matrix] : {std::pair("w13", &expert.w13), {"w2", &expert.w2}}) {
    const std::string name = (shared ? "shared_" : "") + std::string(bare_name);
    if (w_quant == kFp8Table) {
      tensors.erase(name + "_zero");
      for (auto& [key, tensor] : write_weight(through_fp8_table(*matrix, target), name, target))
        tensors[key] = tensor;
      continue;
    }
    const bool halves = target.per_tensor() && tensors.at(name + "_scale").size() == 2;
    for (const auto& [key, tensor] :
         write_weight(quantize(dequantize(*matrix), target, w_quant), name, target, halves)) {
      if (tensors.contains(key)) tensors[key] = tensor.reshaped(tensors.at(key).shape());
    }
  }
  return tensors;
}

}  // namespace

bool takes_fp8_table(const Scheme& scheme) {
  return scheme.weights.zero_point && scheme.activations.has_fnuz_form() && !scheme.activations.blocked();
}

bool requantizes_weights(const Problem& problem, const Profile& profile) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->scheme.weights.scaled() && !profile.w_quant.empty();
}

Problem as_loaded(Problem problem, const Profile& profile) {
  if (!requantizes_weights(problem, profile)) return problem;
  const LayerSpec given = layer_spec(problem);
  LayerSpec& spec = layer_spec(problem);
  spec.scheme = loaded_scheme(given.scheme, profile.w_quant);
  const auto load = [given, w_quant = profile.w_quant, store = problem.experts](int64_t local) {
    return requantized(given, w_quant, false, store->expert(local));
  };
  const int64_t count = problem.experts->count();
  const bool keeps_types = spec.scheme == given.scheme || count == 0;
  problem.experts = computed_experts(count, keeps_types ? problem.experts->types() : types_of(load(0)), load);
  if (given.shared_scheme != given.scheme) return problem;
  spec.shared_scheme = spec.scheme;
  if (problem.weights.contains("shared_w13"))
    problem.weights = requantized(given, profile.w_quant, true, problem.weights);
  return problem;
}

Profile after_loading(Profile profile) {
  profile.w_quant.clear();
  return profile;
}

}  // namespace moecheck
