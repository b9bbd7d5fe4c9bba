// One expert's MLP on the rows routed to it, under a profile.
#pragma once

#include <optional>
#include <vector>

#include "reference/layer/layer.h"
#include "reference/layer/projection.h"

namespace moecheck {

// How the input of a GEMM is quantized.
struct InputQuantizer {
  Quantization quantization;
  std::string variant;  // "none": the values go in as they are
  std::optional<float> static_scale;
  float tensor_amax = 0;  // for the caller to fill in, if needs_tensor_amax()

  bool active() const { return quantization.scaled() && variant != "none"; }
  bool needs_tensor_amax() const { return active() && quantization.takes_static_scale() && !static_scale; }
  Matrix operator()(const Tensor& values) const;
};

// The arithmetic of the routed experts, or of a separate shared one.
struct ExpertArithmetic {
  InputQuantizer x;
  InputQuantizer act;
  Projection first;
  Projection second;
  ActivationArithmetic activation;
  bool round_act = false;
};

ExpertArithmetic expert_arithmetic(const Profile& profile, const LayerSpec& spec, const Problem& problem,
                                   const Scheme& scheme);

class ExpertPass {
 public:
  // `observe` gets each stage.
  ExpertPass(const LayerSpec& spec, const Profile& profile, const ExpertArithmetic& arithmetic,
             const ExpertRoutes& routes, Expert expert, const StageTap& observe);

  // h, [routes, I], from the routes' quantized inputs.
  std::vector<float> activations(const Matrix& x) const;
  // y, [routes, H], times the router weight unless that is left for the final sum to apply.
  std::vector<float> outputs(const std::vector<float>& h) const;
  // The stage "gemm2" of a profile whose epilogue never forms it.
  std::vector<float> unweighted_outputs(const std::vector<float>& h) const;

  // What the final sum must still multiply a route's outputs() by.
  float pending_weight(int64_t route) const { return defers_weight() ? weights_[route] : 1; }
  bool skips_gemm2() const {
    return weight_on_ == WeightOn::Output && arithmetic_.second.takes_router_weight();
  }
  bool defers_weight() const;

 private:
  Matrix second_input(const std::vector<float>& h) const;
  void apply_weights(std::span<float> rows) const;
  void requantize(const std::optional<ExtraQuantization>& extra, std::span<float> rows) const;

  const LayerSpec& spec_;
  const Profile& profile_;
  const ExpertArithmetic& arithmetic_;
  const ExpertRoutes& routes_;
  Expert expert_;
  const StageTap& observe_;
  WeightOn weight_on_;
  std::vector<float> weights_;
};

// The routes' weights as the profile applies them.
std::vector<float> route_weights(const Profile& profile, const Format& dtype, std::vector<float> weights);

}  // namespace moecheck
