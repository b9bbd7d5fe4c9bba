// What the bounded verdict knows of a layer and of its backend before it looks at any expert.
#pragma once

#include <map>
#include <mutex>

#include "harness/verdicts/bound/activation_interval.h"
#include "harness/verdicts/bound/gemm_error.h"
#include "harness/verdicts/judgement.h"
#include "reference/layer/layer_plan.h"

namespace moecheck {

// Where a GEMM's result may be rounded on its way through the epilogue.
struct EpilogueRounds {
  Rounds before_bias = Rounds::Never;
  Rounds after_bias = Rounds::Never;
  Rounds after_weight = Rounds::Never;
};

// What the plan says of an expert. The bound changes from intervals to variances at GEMM2, so it reads the
// steps, and does not run them one by one.
struct DeclaredExpert {
  InputQuantizer x;
  InputQuantizer act;
  Projection first;
  Activation activation;
  WeightOn weight_on = WeightOn::Output;
  bool round_act = false;
  bool x_by_sender = false;
  std::optional<ExtraQuantization> route_quant;
};

// The legal arithmetic of the routed experts, or of the shared one.
struct ExpertFreedom {
  DeclaredExpert declared;
  bool own_scheme = false;  // not the routed experts', so the profile's units and quantizers do not apply
  bool gemm1_open = true;
  bool x_quant_open = true;
  SumModel first;
  SumModel second;
  Rounds act = Rounds::Maybe;
};

// Open choices that move the result further than a bound should, and so are tried in turn.
struct QuantizerChoice {
  std::string x_quant;  // as in a Profile
  std::string act_quant;
  bool weight_rounded = false;  // before it multiplies the input
  std::string shared_quant;     // for both inputs of a separate shared expert in a scheme of its own
  std::string gemm1_quant;      // the variant, if the profile declares that GEMM1's output is quantized
};

class BoundedLayer {
 public:
  explicit BoundedLayer(const Submission& submission);

  bool is_separate(const ExpertRoutes& routes) const { return moecheck::is_separate(spec, routes); }
  const ExpertFreedom& freedom(const ExpertRoutes& routes) const {
    return routes.shared() ? shared_ : routed_;
  }
  WeightOn weight_on(const ExpertRoutes& routes) const { return freedom(routes).declared.weight_on; }
  const ActivationInterval& activation(const ExpertRoutes& routes) const {
    return routes.shared() ? shared_activation_ : routed_activation_;
  }
  // Whether h has a dynamic per-tensor scale, which every token of the call takes part in.
  bool needs_act_amax() const { return steps.needs_tensor_amax(Half::Second); }

  // Every legal combination, the defaults first.
  std::vector<QuantizerChoice> choices() const;
  InputQuantizer x_quantizer(const ExpertRoutes& routes, const QuantizerChoice& choice) const;
  std::optional<InputQuantizer> gemm1_quantizer(const QuantizerChoice& choice) const;
  InputQuantizer act_quantizer(const ExpertRoutes& routes, const QuantizerChoice& choice) const;

  // The routes of these tokens, with no more rows in an entry than one thread should take.
  std::vector<ExpertRoutes> plan(std::span<const int64_t> tokens) const;
  // Kept, as far as memory allows, since each pass reads it again.
  Expert expert(int64_t local) const;

  // The router weight, or the shared expert's gate, as a kernel may apply it after a GEMM.
  Interval weight(const ExpertRoutes& routes, int64_t route) const;
  // The routes' rows of x, before quantization, and the largest magnitude under their per-tensor scale.
  std::vector<Interval> inputs(const ExpertRoutes& routes, const QuantizerChoice& choice) const;
  Interval input_amax(const ExpertRoutes& routes, const QuantizerChoice& choice) const;

  EpilogueRounds epilogue_rounds(RoundingPoint result, bool has_bias, bool has_weight) const;

  const Submission& submission;
  const Problem& problem;
  const Profile& profile;
  const LayerSpec& spec;
  const LayerPlan steps;
  const Grid dtype;
  const Routing routing;
  const Tensor x;

 private:
  Interval input_weight(float weight, bool rounded) const;
  void bound_routed_inputs();
  std::vector<Interval> input_of(int64_t token, bool routed) const;
  void measure_inputs();

  ExpertFreedom routed_;
  ExpertFreedom shared_;
  ActivationInterval routed_activation_;
  ActivationInterval shared_activation_;
  std::map<int64_t, std::vector<Interval>>
      routed_inputs_;                // by token, if the plan has steps before the routes
  std::vector<Interval> rank_amax_;  // by scale_group(), where each rank scales its own rows
  Interval x_amax_;
  Interval routed_amax_;
  std::array<Interval, 2> weighted_x_amax_;  // by QuantizerChoice::weight_rounded

  mutable std::mutex mutex_;
  mutable std::map<int64_t, Expert> experts_;
  mutable size_t kept_bytes_ = 0;
};

}  // namespace moecheck
