#pragma once

// Runs steps of a plan in floating point, on the rows that are routed to one expert.

#include <array>

#include "reference/layer/layer.h"

namespace moecheck {

// The largest magnitudes under dynamic per-tensor scales, by Half. A missing one is that of the rows at hand.
using TensorAmax = std::array<std::optional<float>, 2>;

// Takes the routes' rows of the stages that `wants` asks for.
struct StageSink {
  std::function<bool(Stage)> wants;
  std::function<void(Stage, std::span<const float>)> take;
};

class ExpertPass {
 public:
  // `routes` has the weights as the profile applies them.
  ExpertPass(const LayerSpec& spec, const ExpertRoutes& routes, Expert expert, const LayerOptions& options,
             TensorAmax amax = {}, StageSink sink = {});

  // Each returns the rows after the last step. The second starts at a step that multiplies.
  std::vector<float> run(std::span<const RouteStep> steps, std::vector<float> rows);
  std::vector<float> run(std::span<const RouteStep> steps, Matrix quantized);

  // What the sum over routes must still multiply a route's row by.
  float pending_weight(int64_t route) const { return weight_pending_ ? routes_.weights[route] : 1; }

 private:
  void apply(const step::WeighInput&);
  void apply(const step::Quantize& step);
  void apply(const step::Multiply& step);
  void apply(const step::WeighGemm1&);
  void apply(const step::Requantize& step);
  void apply(const step::Activate& step);
  void apply(const step::WeighAct& step);
  void apply(const step::WeighOutput& step);
  void apply(const step::Store& step);

  int64_t width() const { return std::ssize(rows_) / routes_.size(); }
  bool wants(Stage stage) const { return sink_.wants && sink_.wants(stage); }
  void weigh(std::span<float> rows) const;

  const LayerSpec& spec_;
  const ExpertRoutes& routes_;
  const Expert expert_;
  const LayerOptions& options_;
  const TensorAmax amax_;
  const StageSink sink_;

  std::vector<float> rows_;
  Matrix quantized_;
  bool weighed_in_epilogue_ = false;
  bool weight_pending_ = false;
};

// The routes' weights as the profile applies them.
std::vector<float> route_weights(const Profile& profile, const Format& dtype, std::vector<float> weights);

}  // namespace moecheck
