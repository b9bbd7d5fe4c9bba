#include "harness/tests/support/identify_trial.h"

#include <fmt/core.h>

#include "cases/generate/random.h"
#include "harness/identify/search.h"
#include "harness/tests/support/drawn_profile.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

CaseLine trial_line(int64_t seed) {
  const std::vector<std::string> schemes = scheme_names();
  const std::string& scheme = schemes[seed % schemes.size()];
  const Random random = Random(seed).of("trial");
  std::string text =
      fmt::format("{} top_k={} seed={}", scheme, std::array{1, 2, 2, 3, 4}[random.below(0, 5)], seed);
  if (scheme != "bf16" && scheme != "fp16" && random.one_in(1, 5)) text += " dtype=fp16";
  if (scheme.starts_with("fp8") && random.one_in(2, 5)) text += " fnuz=true";
  if (scheme == "fp8_tensor" && random.one_in(3, 2)) text += " scales=static";
  if (scheme == "int4_a16" && random.one_in(4, 2)) text += " zero_points=true";
  if (random.one_in(5, 8)) text += " expert_bias=true";
  if (random.one_in(6, 10)) text += " shared=separate";
  return parse_case_line(text);
}

// Each expert is generated once.
Problem held_in_memory(Problem problem) {
  problem.experts = stacked_experts(stack_experts(*problem.experts));
  return problem;
}

}  // namespace

IdentifyTrial run_identify_trial(int64_t seed) {
  IdentifyTrial trial{trial_line(seed)};
  const DrawnProfile drawn = draw_legal_profile(generate(trial.line).problem, seed);
  trial.truth = drawn.profile;
  const BlackBox box = [&](const Case& test) { return run_layer(test.problem, trial.truth).at("out"); };
  trial.identification = identify(box, trial.line);
  if (!trial.claimed()) return trial;

  using enum Data;
  for (const Data data :
       {Dense, Normal, Outliers, Means, Constant, LowRank, Zeros, Wide, Tiny, Ties, Saturating}) {
    if ((data == Ties || data == Saturating) && !trial.line.scheme.activations.scaled()) continue;
    CaseLine line = trial.line;
    line.data = data;
    line.seed = Random(seed).of("fresh").below(static_cast<int64_t>(data), 1 << 30);
    Observation fresh{.problem = held_in_memory(generate(line).problem)};
    fresh.out = to_floats(run_layer(fresh.problem, trial.truth).at("out"));
    trial.fresh_outputs += std::ssize(fresh.out);
    trial.fresh_differing += std::ssize(differing_outputs(fresh, trial.identification.profile));
  }
  return trial;
}

}  // namespace moecheck
