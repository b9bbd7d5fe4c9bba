// One expert on some tokens, one step at a time, so that profiles can be compared inside the
// layer and share the steps in which they agree. It only screens: run_layer() has the last word.
#pragma once

#include "harness/identify/probe.h"
#include "reference/layer/routes.h"

namespace moecheck {

// The steps go from x to z, from z to h, and from h to the weighted y.
enum class ExpertStep : uint8_t { First, Activation, Second };
inline constexpr std::array kExpertSteps{ExpertStep::First, ExpertStep::Activation, ExpertStep::Second};

// A bare result leaves out the step's roundings to 16 bits, which hide almost every last-bit difference.
enum class StepResult : uint8_t { Bare, Rounded };

// Whether two profiles say the same of a step, roundings aside.
bool same_step(ExpertStep step, const Profile& one, const Profile& other);

class ExpertSteps {
 public:
  // The probe's first expert, on all its tokens.
  ExpertSteps(const ProbeLayer& layer, const Probe& probe);
  // The problem's first token, on the expert of its last slot.
  explicit ExpertSteps(Problem problem);

  // From now on the GEMMs give only a sample of their results, and the activation cannot be run.
  void keep_few_columns();

  const std::vector<float>& x() const { return x_; }
  // `input` has a row for each token, and so has the result.
  std::vector<float> run(ExpertStep step, const Profile& profile, const std::vector<float>& input,
                         StepResult result) const;

 private:
  Problem problem_;
  LayerSpec spec_;
  Expert expert_;
  std::vector<float> x_;
  std::vector<float> weights_;  // the router's
};

}  // namespace moecheck
