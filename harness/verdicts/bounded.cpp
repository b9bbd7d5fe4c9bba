#include "harness/verdicts/bounded.h"

#include <fmt/core.h>

#include "harness/verdicts/bounded_stages.h"
#include "harness/verdicts/bounded_trial.h"
#include "harness/verdicts/compare.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

using Tokens = std::span<const int64_t>;

// Choices are first tried on a token or two, with about so many values of h, which rules most of them out.
constexpr int64_t kScreenValues = 512;

// Tokens are judged in batches of about so many outputs, so that memory does not grow with the case.
constexpr int64_t kBatchOutputs = int64_t{1} << 21;

// Fewer draws need a wider gain test, but a large layer has more than enough data for that.
int draws_for(const LayerSpec& spec, size_t tokens) {
  const double products = static_cast<double>(tokens) * static_cast<double>(spec.top_k) *
                          static_cast<double>(spec.hidden) * static_cast<double>(spec.intermediate);
  return products <= 0x1p22 ? 32 : products <= 0x1p27 ? 16 : kFewestDraws;
}

bool fits(const TrialResult& result) { return result.tests.failure.empty(); }

// One that fits, if any does, and the closest of those.
const TrialResult& best_of(const std::vector<TrialResult>& results) {
  return *std::ranges::min_element(
      results, {}, [](const TrialResult& result) { return std::pair(!fits(result), result.tests.distance); });
}

// Those that fit, or else the nearest.
std::vector<QuantizerChoice> surviving_choices(const std::vector<TrialResult>& results) {
  std::vector<QuantizerChoice> choices;
  for (const TrialResult& result : results) {
    if (fits(result)) choices.insert(choices.end(), result.choices.begin(), result.choices.end());
  }
  return choices.empty() ? best_of(results).choices : choices;
}

// Those with the largest finite results. Empty when they would be all the tokens.
std::vector<int64_t> screen_tokens(const BoundedLayer& layer, Tokens tokens) {
  const size_t count = layer.spec.top_k * layer.spec.intermediate >= kScreenValues ? 1 : 2;
  if (tokens.size() <= count) return {};
  const Tensor& out = require_tensor(layer.evidence.outputs, "out");
  std::vector<std::pair<double, int64_t>> by_size;
  for (const int64_t token : tokens) {
    const bool finite_input =
        std::ranges::all_of(to_floats(layer.x[token]), [](float value) { return std::isfinite(value); });
    double size = 0;
    for (const float value : to_floats(out[token])) size += std::fabs(value);
    by_size.emplace_back(std::isfinite(size) && finite_input ? -size : 0, token);
  }
  std::ranges::sort(by_size);
  std::set<int64_t> chosen;
  for (size_t i = 0; i < count; ++i) chosen.insert(by_size[i].second);
  return {chosen.begin(), chosen.end()};
}

// Empty if no quantizer is open.
std::string quantizer_name(const BoundedLayer& layer, const QuantizerChoice& choice) {
  if (!layer.spec.scheme.activations.scaled()) return "";
  if (!layer.profile.is_open(ProfileField::XQuant)) {
    return layer.profile.is_open(ProfileField::ActQuant) ? choice.act_quant : "";
  }
  if (!layer.profile.is_open(ProfileField::ActQuant) || choice.x_quant == choice.act_quant)
    return choice.x_quant;
  return choice.x_quant + "+" + choice.act_quant;
}

// Single names first.
std::vector<std::string> quantizer_names(const BoundedLayer& layer,
                                         const std::vector<QuantizerChoice>& choices) {
  std::vector<std::string> names;
  for (const bool pairs : {false, true}) {
    for (const QuantizerChoice& choice : choices) {
      std::string name = quantizer_name(layer, choice);
      if (name.empty() || pairs != (name.find('+') != std::string::npos)) continue;
      if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
    }
  }
  return names;
}

void report_failure(const BoundedLayer& layer, Tokens tokens, const TrialResult& result,
                    Judgement& judgement) {
  const Tensor out = require_tensor(layer.evidence.outputs, "out").gather(tokens);
  Comparison comparison{"out", layer.spec.scheme.dtype, f32_tensor(out.shape(), result.expected),
                        decoded(float_format(out.dtype()), out)};
  if (std::ssize(tokens) != layer.x.dim(0)) comparison.rows.emplace(tokens.begin(), tokens.end());
  const int64_t first_wrong = std::ranges::find(result.tests.wrong, 1) - result.tests.wrong.begin();
  std::optional<Mismatch> mismatch =
      first_stage_out_of_bounds(layer, tokens, tokens[first_wrong / out[0].size()]);
  if (!mismatch) mismatch = mismatch_at(comparison, result.tests.wrong);
  std::string reason = result.tests.failure;
  if (const std::string nearest = quantizer_name(layer, result.choices.front()); !nearest.empty())
    reason += fmt::format(", with the nearest quantizer, {}", nearest);
  fail_with(judgement, std::move(mismatch.value()), reason);
}

// Leaves in `choices` those that fit every token, or else the nearest.
Judgement judge_tokens(const BoundedLayer& layer, Tokens tokens, std::vector<QuantizerChoice>& choices) {
  const int64_t outputs_per_token = layer.spec.hidden * (layer.spec.unsummed ? layer.spec.top_k : 1);
  const auto batch_size = static_cast<size_t>(std::max<int64_t>(kBatchOutputs / outputs_per_token, 1));
  Judgement judgement{Status::Pass, Verdict::Bounded};
  double bound_squares = 0;
  double reference_squares = 0;
  bool rejects_zeros = false;
  for (size_t first = 0; first < tokens.size() && judgement.status == Status::Pass; first += batch_size) {
    const Tokens batch = tokens.subspan(first, std::min(batch_size, tokens.size() - first));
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
  if (judgement.status == Status::Pass && !rejects_zeros && !layer.plan(tokens).empty())
    skip_for_no_signal(judgement);
  return judgement;
}

// The closest choice on a few tokens is judged on all. Only if it does not pass are the others, so `choices`
// may keep some that further tokens would rule out.
Judgement judge_after_screening(const BoundedLayer& layer, Tokens tokens, Tokens few,
                                std::vector<QuantizerChoice>& choices) {
  const std::vector<TrialResult> screened = run_trial(layer, few, choices, kFewestDraws);
  choices = surviving_choices(screened);
  std::vector<QuantizerChoice> closest{best_of(screened).choices.front()};
  Judgement judgement = judge_tokens(layer, tokens, closest);
  if (judgement.status != Status::Fail || choices.size() == 1 || !fits(best_of(screened))) return judgement;
  return judge_tokens(layer, tokens, choices);
}

}  // namespace

Judgement judge_bounded(const Evidence& evidence) {
  const BoundedLayer layer(evidence);
  const std::vector<int64_t> tokens = compared_tokens(evidence, layer.x.dim(0));
  std::vector<QuantizerChoice> choices = layer.choices();
  // A dynamic per-tensor scale needs all tokens anyway.
  const bool screens = choices.size() > 1 && !layer.needs_act_amax();
  const std::vector<int64_t> few = screens ? screen_tokens(layer, tokens) : std::vector<int64_t>();
  Judgement judgement =
      few.empty() ? judge_tokens(layer, tokens, choices) : judge_after_screening(layer, tokens, few, choices);
  if (judgement.status != Status::Fail) judgement.fitting_quantizers = quantizer_names(layer, choices);
  return judgement;
}

}  // namespace moecheck
