#include "harness/verdicts/bounded.h"

#include "harness/verdicts/bounded_trial.h"
#include "harness/verdicts/compare.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

using Tokens = std::span<const int64_t>;

// Choices are first tried on so many tokens, which rules most of them out.
constexpr size_t kScreenTokens = 2;
constexpr int kScreenDraws = 16;
// Tokens are judged in batches of about so many outputs, so that memory does not grow with the case.
constexpr int64_t kBatchOutputs = int64_t{1} << 21;

// Fewer draws need a wider gain test, but a large layer has more than enough data for that.
int draws_for(const LayerSpec& spec, size_t tokens) {
  const double products = static_cast<double>(tokens) * static_cast<double>(spec.top_k) *
                          static_cast<double>(spec.hidden) * static_cast<double>(spec.intermediate);
  return products <= 0x1p25 ? 32 : products <= 0x1p31 ? 16 : 8;
}

bool fits(const TrialResult& result) { return result.tests.failure.empty(); }

// One that fits, if any does, and the closest of those.
const TrialResult& best_of(const std::vector<TrialResult>& results) {
  return *std::ranges::min_element(
      results, {}, [](const TrialResult& result) { return std::pair(!fits(result), result.tests.distance); });
}

// Those that fit, or else the nearest.
std::vector<Choice> surviving_choices(const std::vector<TrialResult>& results) {
  std::vector<Choice> choices;
  for (const TrialResult& result : results) {
    if (fits(result)) choices.insert(choices.end(), result.choices.begin(), result.choices.end());
  }
  return choices.empty() ? best_of(results).choices : choices;
}

// Tokens with routes, spread over the batch.
std::vector<int64_t> screen_tokens(const BoundedLayer& layer, Tokens tokens) {
  std::set<int64_t> served;
  for (const ExpertRoutes& routes : layer.plan(tokens))
    served.insert(routes.tokens.begin(), routes.tokens.end());
  const std::vector<int64_t> all(served.begin(), served.end());
  std::vector<int64_t> chosen;
  if (all.size() < 2 * kScreenTokens) return chosen;
  for (size_t i = 0; i < kScreenTokens; ++i) chosen.push_back(all[i * all.size() / kScreenTokens]);
  return chosen;
}

// Empty if no quantizer is open.
std::string quantizer_name(const BoundedLayer& layer, const Choice& choice) {
  if (!layer.spec.scheme.activations.scaled()) return "";
  if (!layer.profile.is_open(ProfileField::XQuant)) {
    return layer.profile.is_open(ProfileField::ActQuant) ? choice.act_quant : "";
  }
  if (!layer.profile.is_open(ProfileField::ActQuant) || choice.x_quant == choice.act_quant)
    return choice.x_quant;
  return choice.x_quant + "+" + choice.act_quant;
}

// Single names first.
std::vector<std::string> quantizer_names(const BoundedLayer& layer, const std::vector<Choice>& choices) {
  std::vector<std::string> names;
  for (const Choice& choice : choices) {
    std::string name = quantizer_name(layer, choice);
    if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  std::ranges::stable_partition(names,
                                [](const std::string& name) { return name.find('+') == std::string::npos; });
  return names;
}

void report_failure(const BoundedLayer& layer, Tokens tokens, const TrialResult& result,
                    Judgement& judgement) {
  const Tensor out = require_tensor(layer.evidence.outputs, "out").gather(tokens);
  Comparison comparison{"out", layer.spec.scheme.dtype, f32_tensor(out.shape(), result.expected),
                        decoded(float_format(out.dtype()), out)};
  if (std::ssize(tokens) != layer.x.dim(0)) comparison.rows.emplace(tokens.begin(), tokens.end());
  judgement.nearest_quantizer = quantizer_name(layer, result.choices.front());
  fail_with(judgement, mismatch_at(comparison, result.tests.wrong).value(), result.tests.failure);
}

}  // namespace

Judgement judge_bounded(const Evidence& evidence) {
  const BoundedLayer layer(evidence);
  const std::vector<int64_t> tokens = compared_tokens(evidence, layer.x.dim(0));
  const int64_t outputs_per_token = layer.spec.hidden * (layer.spec.unsummed ? layer.spec.top_k : 1);
  const auto batch_size = static_cast<size_t>(std::max<int64_t>(kBatchOutputs / outputs_per_token, 1));

  std::vector<Choice> choices = layer.choices();
  if (choices.size() > 2 && !layer.needs_act_amax()) {
    const std::vector<int64_t> few = screen_tokens(layer, tokens);
    if (!few.empty()) choices = surviving_choices(run_trial(layer, few, choices, kScreenDraws));
  }

  Judgement judgement{Status::Pass, Verdict::Bounded};
  double bound_squares = 0;
  double reference_squares = 0;
  bool rejects_zeros = false;
  for (size_t first = 0; first < tokens.size() && judgement.status == Status::Pass; first += batch_size) {
    const Tokens batch = Tokens(tokens).subspan(first, std::min(batch_size, tokens.size() - first));
    const std::vector<TrialResult> results =
        run_trial(layer, batch, choices, draws_for(layer.spec, batch.size()));
    const TrialResult& best = best_of(results);
    choices = surviving_choices(results);
    judgement.rows_checked += std::ssize(batch);
    judgement.elements_checked += best.tests.bounded;
    judgement.bound_used = std::max(judgement.bound_used, best.tests.strain);
    bound_squares += best.tests.bound_squares;
    reference_squares += best.tests.reference_squares;
    rejects_zeros |= best.tests.rejects_zeros;
    if (!fits(best)) report_failure(layer, batch, best, judgement);
  }
  if (reference_squares > 0) judgement.bound_width = std::sqrt(bound_squares / reference_squares);
  if (judgement.status == Status::Fail) return judgement;

  judgement.fitting_quantizers = quantizer_names(layer, choices);
  if (!rejects_zeros && !layer.plan(tokens).empty()) skip_for_no_signal(judgement);
  return judgement;
}

}  // namespace moecheck
