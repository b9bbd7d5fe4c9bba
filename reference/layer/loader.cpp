#include "reference/layer/loader.h"

#include "reference/layer/routes.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

// Replaces those of `tensors` that hold the expert's two matrices.
void write_requantized(const Expert& expert, const Quantization& target, const std::string& variant,
                       const std::string& prefix, TensorMap& tensors) {
  for (const auto& [name, matrix] : {std::pair("w13", &expert.w13), {"w2", &expert.w2}}) {
    const Tensor& scales = tensors.at(prefix + name + "_scale");
    const bool halves = target.per_tensor() && scales.size() == 2;
    for (const auto& [key, tensor] :
         write_weight(quantize(dequantize(*matrix), target, variant), prefix + name, target, halves)) {
      if (tensors.contains(key)) tensors[key] = tensor.reshaped(tensors.at(key).shape());
    }
  }
}

class RequantizedExperts final : public ExpertStore {
 public:
  RequantizedExperts(Problem problem, std::string variant)
      : problem_(std::move(problem)), variant_(std::move(variant)) {}

  int64_t count() const override { return problem_.experts->count(); }
  TensorTypes types() const override { return problem_.experts->types(); }
  TensorMap expert(int64_t local_index) const override {
    const LayerSpec& spec = layer_spec(problem_);
    TensorMap tensors = problem_.experts->expert(local_index);
    write_requantized(read_expert(spec, tensors), spec.scheme.weights, variant_, "", tensors);
    return tensors;
  }

 private:
  Problem problem_;
  std::string variant_;
};

}  // namespace

bool requantizes_weights(const Problem& problem, const Profile& profile) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->scheme.weights.scaled() && !profile.w_quant.empty();
}

Problem as_loaded(Problem problem, const Profile& profile) {
  if (!requantizes_weights(problem, profile)) return problem;
  const LayerSpec& spec = layer_spec(problem);
  problem.experts = std::make_shared<RequantizedExperts>(problem, profile.w_quant);
  if (spec.shared_scheme == spec.scheme && problem.weights.contains("shared_w13"))
    write_requantized(load_expert(spec, problem, kSharedExpert), spec.scheme.weights, profile.w_quant,
                      "shared_", problem.weights);
  return problem;
}

Profile after_loading(Profile profile) {
  profile.w_quant.clear();
  return profile;
}

}  // namespace moecheck
