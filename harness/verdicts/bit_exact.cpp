#include "harness/verdicts/bit_exact.h"

#include <algorithm>
#include <array>

#include "harness/verdicts/compare.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

enum class Holds : uint8_t { Values, Codes, Scales };

struct ExactStage {
  std::string_view name;
  Holds holds;
  bool per_route;
};

// The stages stand in the order in which they are computed.
constexpr std::array<ExactStage, 8> kStages{{
    {"x_q_scale", Holds::Scales, false},
    {"x_q", Holds::Codes, false},
    {"gemm1", Holds::Values, true},
    {"act", Holds::Values, true},
    {"act_q_scale", Holds::Scales, true},
    {"act_q", Holds::Codes, true},
    {"gemm2", Holds::Values, true},
    {"weighted", Holds::Values, true},
}};

// Which of the compared tokens, and which of their slots, have a route on this rank.
struct Served {
  std::vector<uint8_t> tokens;
  std::vector<uint8_t> slots;
  bool any = false;  // the shared expert counts too
};

Served find_served(const LayerSpec& spec, const std::vector<ExpertRoutes>& plan,
                   const std::vector<int64_t>& tokens) {
  Served served{std::vector<uint8_t>(tokens.size()), std::vector<uint8_t>(tokens.size() * spec.top_k)};
  for (const ExpertRoutes& routes : plan) {
    served.any |= routes.size() > 0;
    if (routes.shared()) continue;
    for (int64_t i = 0; i < routes.size(); ++i) {
      const int64_t row = std::ranges::lower_bound(tokens, routes.tokens[i]) - tokens.begin();
      served.tokens[row] = 1;
      served.slots[row * spec.top_k + routes.slots[i]] = 1;
    }
  }
  return served;
}

const Format& stage_format(const ExactStage& stage, const Quantization& activations) {
  if (stage.holds == Holds::Values || (stage.holds == Holds::Scales && !activations.scaled())) return kF32;
  return stage.holds == Holds::Codes ? *activations.element : *activations.scale;
}

Comparison stage_comparison(const Submission& submission, const LayerSpec& spec, const Served& served,
                            const ExactStage& stage, const TensorMap& reference) {
  const Quantization& activations = spec.scheme.activations;
  const Format& format = stage_format(stage, activations);
  Comparison comparison{std::string(stage.name), &format};
  Tensor expected = require_tensor(reference, stage.name);
  Tensor actual = require_tensor(submission.outputs, stage.name);
  if (stage.holds != Holds::Scales || !activations.per_tensor()) {
    if (stage.per_route && stage.holds != Holds::Values) {
      expected = expected.reshaped({expected.dim(0) / spec.top_k, spec.top_k, expected.dim(1)});
      actual = actual.reshaped({actual.dim(0) / spec.top_k, spec.top_k, actual.dim(1)});
    }
    actual = compared_rows(submission, actual);
    comparison.rows = submission.tokens;
    comparison.counted = stage.per_route ? served.slots : served.tokens;
  }
  comparison.expected = decoded(format, expected);
  comparison.actual = decoded(format, actual);
  return comparison;
}

std::optional<Mismatch> first_wrong_stage(const Submission& submission, const LayerSpec& spec,
                                          const Served& served, const TensorMap& reference) {
  if (std::ranges::count(served.slots, 1) == 0) return std::nullopt;
  for (const ExactStage& stage : kStages) {
    if (!submission.outputs.contains(stage.name) || !reference.contains(stage.name)) continue;
    // The stage has the scheme's shape, which cannot hold the scales of other groups.
    if (stage.name == "act_q_scale" && !submission.profile.act_quant.empty() &&
        check_quantizer_text(submission.profile.act_quant).group != 0)
      continue;
    if (auto mismatch = compare_bits(stage_comparison(submission, spec, served, stage, reference))) {
      return mismatch;
    }
  }
  return std::nullopt;
}

}  // namespace

Judgement judge_bit_exact(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const LayerSpec& spec = layer_spec(problem);
  const Format& dtype = *spec.scheme.dtype;
  LayerOptions options{submission.routing ? *submission.routing : layer_routing(spec, problem),
                       submission.tokens};
  for (const ExactStage& stage : kStages) {
    if (submission.outputs.contains(stage.name)) options.stages.emplace(stage.name);
  }
  const TensorMap reference = run_layer(problem, submission.profile, options);
  const std::vector<int64_t> tokens = compared_tokens(submission, problem.find("x").dim(0));
  const Served served = find_served(spec, plan_routes(spec, problem, *options.routing, tokens), tokens);

  // A backend stores `out` in the layer's dtype, whether or not its profile says so.
  const Tensor& out = require_tensor(reference, "out");
  std::vector<float> expected = to_floats(out);
  round_all(dtype, expected);
  const Tensor actual = compared_rows(submission, require_tensor(submission.outputs, "out"));

  const Evidence evidence{std::ssize(tokens), out.size()};
  std::optional<Mismatch> mismatch = first_wrong_stage(submission, spec, served, reference);
  if (!mismatch) {
    mismatch = compare_bits({"out", &dtype, f32_tensor(out.shape(), expected),
                             decoded(float_format(actual.dtype()), actual), submission.tokens});
  }
  if (mismatch) return failed(cause::FailedTest{}, std::move(*mismatch), evidence);
  return served.any && !has_signal(expected) ? without_signal(evidence) : passed(Verdict::BitExact, evidence);
}

}  // namespace moecheck
