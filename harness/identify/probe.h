// Probes: a few tokens and experts, which stand for calls of the layer's own shape.
#pragma once

#include <string>
#include <vector>

#include "cases/generate/case_line.h"
#include "harness/identify/weight_draft.h"
#include "reference/layer/profile.h"

namespace moecheck {

enum class ProbeKind : uint8_t {
  Sum,
  ActTies,
  Activation,
  XTies,
  Floors,
  Gemm1,
  Gemm2,
  Dense,
  ActivationEdge,
  Table,
  Gemm1Edge,
  Gemm2Edge,
  SumEdge,
  Hard,
  Rivals,
  Confirmation,
  FullSize,
  Checked
};
inline constexpr EnumNames<ProbeKind, 18> kProbeKindNames{
    "probe",
    {"final sum", "ties of h", "activation", "ties of x", "tiny values", "cancellation in GEMM1",
     "cancellation in GEMM2", "dense", "activation on edge", "activation table", "GEMM1 on edge",
     "GEMM2 on edge", "final sum on edge", "hard data", "against rivals", "generated cases", "full size",
     "the case itself"}};

struct ProbeRoute {
  int32_t expert = 0;
  float weight = 1;
};

struct ProbeToken {
  std::vector<float> x;
  // The last one takes the last slot. Slots that are left over go to other experts, with weight 0.
  std::vector<ProbeRoute> routes{{}};
};

struct Probe {
  ProbeKind kind = ProbeKind::Dense;
  std::vector<TensorMap> experts;  // the layer's experts repeat these
  float x_scale = 1;               // for a layer with static scales
  float act_scale = 1;
  std::vector<ProbeToken> tokens;
  bool shared_expert = false;  // it would hide the routed ones, so it has no output unless this asks for one
};

// The probe with only one of its tokens.
Probe with_token(const Probe& probe, int64_t token);

// Experts that repeat `experts`.
std::shared_ptr<const ExpertStore> repeated_experts(std::vector<TensorMap> experts, int64_t count);

// The layer that probes are made for.
class ProbeLayer {
 public:
  explicit ProbeLayer(const CaseLine& line);

  const CaseLine& line() const { return line_; }
  const Scheme& scheme() const { return line_.scheme; }
  // A stream for one purpose.
  Random random(std::string_view purpose) const { return Random(line_.seed).of("identify").of(purpose); }
  int64_t gemm1_width() const { return line_.intermediate * (line_.activation.gated ? 2 : 1); }
  bool has_dynamic_tensor_scale() const { return scheme().activations.per_tensor() && !line_.static_scales; }

  WeightDraft blank_w13() const { return {scheme().weights, gemm1_width(), line_.hidden}; }
  WeightDraft blank_w2() const { return {scheme().weights, line_.hidden, line_.intermediate}; }
  TensorMap expert(const WeightDraft& w13, const WeightDraft& w2) const;
  // A static scale with this significand under which values up to `amax` fit.
  float static_scale(float amax, float significand = 1) const;

  // The probe's tokens in as many batches as they need, each without what cannot reach its output.
  std::vector<Problem> models(const Probe& probe) const;
  // Returns the probe's batches as the black box gets them: with every route, and filled up with copies of
  // the tokens.
  std::vector<Case> calls(const Probe& probe) const;
  // The reference's outputs for all the tokens.
  std::vector<float> predict(const Probe& probe, const Profile& profile) const;

 private:
  Problem weights_of(const Probe& probe) const;
  TensorMap inputs_of(std::span<const ProbeToken> tokens, int64_t count, bool idle_routes) const;
  std::vector<std::span<const ProbeToken>> batches(const Probe& probe) const;

  CaseLine line_;
  Problem base_;
};

}  // namespace moecheck
