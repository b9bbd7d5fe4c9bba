#include "harness/verdicts/bound/bounded.h"

#include "harness/freed_memory.h"
#include "harness/verdicts/bound/choice_fit.h"
#include "harness/verdicts/bound/stages.h"
#include "harness/verdicts/compare.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/sender.h"

namespace moecheck {
namespace {

using Tokens = std::span<const int64_t>;

// Choices are first tried on a token or two, with about so many values of h, which rules most of them out.
constexpr int64_t kScreenValues = 512;

constexpr size_t kFurtherScreenTokens = 6;
// A pair of quantizers cannot pass if another holds most rows and is this many times as near to each of them.
// Otherwise one wrong row could choose a pair that excuses it. It is fitted with verdict_rates_test.
constexpr double kMostDistanceRatio = 1.2;

// An output that is further off than so many times its bound is not tried again with rounded scales.
constexpr double kMostStrainOfRoundedScales = 64;

// Tokens are judged in batches of about so many outputs, so that memory does not grow with the case.
constexpr int64_t kBatchOutputs = int64_t{1} << 21;

// Each expert would otherwise fault its working memory in anew.
constexpr double kWorkingBytes = 64e6;

// Fewer draws need a wider gain test, but a large layer has more than enough data for that.
int draws_for(const LayerSpec& spec, size_t tokens) {
  const double products = static_cast<double>(tokens) * static_cast<double>(spec.top_k) *
                          static_cast<double>(spec.hidden) * static_cast<double>(spec.intermediate);
  return products <= 0x1p22 ? 32 : products <= 0x1p27 ? 16 : kFewestDraws;
}

bool fits(const ChoiceFit& result) { return !result.tests.failure; }

// Whether `rival` holds most rows and is much nearer to each of those than `result` is. Then `result` is not
// the kernel's choice, even if its bound is wide enough to hold a row that the rival rejects. Rows are
// counted, since one code that flips can bring a rival much nearer to one row. A row that either choice
// cannot bound says nothing for or against it.
bool is_outdone_by(const ChoiceFit& result, const ChoiceFit& rival) {
  const std::vector<double>& own = result.tests.row_distances;
  const std::vector<double>& other = rival.tests.row_distances;
  int64_t telling = 0;
  int64_t nearer = 0;
  for (int64_t row = 0; row < std::ssize(own); ++row) {
    if (own[row] == 0 || !std::isfinite(own[row] + other[row])) continue;
    ++telling;
    // The reference leaves the routes unquantized, so a rival that is nearer than their codes only mimics
    // them.
    const double nearest = std::max(other[row], result.tests.code_distances[row]);
    if (own[row] > kMostDistanceRatio * nearest && std::ranges::binary_search(rival.tests.right_rows, row))
      ++nearer;
  }
  return 2 * nearer > telling;
}

bool is_plausible(const ChoiceFit& result, const std::vector<ChoiceFit>& all) {
  return std::ranges::none_of(all, [&](const ChoiceFit& rival) { return is_outdone_by(result, rival); });
}

// The closest of the choices that fit. But if all of those are outdone, one that is not comes first.
const ChoiceFit& best_of(const std::vector<ChoiceFit>& results) {
  return *std::ranges::min_element(results, {}, [&](const ChoiceFit& result) {
    return std::tuple(!is_plausible(result, results), !fits(result), result.tests.distance);
  });
}

// The choices that explain the output, or the closest one if none does.
std::vector<QuantizerChoice> surviving_choices(const std::vector<ChoiceFit>& results) {
  if (!fits(best_of(results))) return best_of(results).choices;
  std::vector<QuantizerChoice> choices;
  for (const ChoiceFit& result : results) {
    if (fits(result)) choices.insert(choices.end(), result.choices.begin(), result.choices.end());
  }
  return choices;
}

// Whether a wrong row among the few that were tried could have made the choice, by ruling out a tighter one.
bool is_contested(const std::vector<ChoiceFit>& results) {
  const ChoiceFit& best = best_of(results);
  return !fits(best) || std::ranges::any_of(results, [&](const ChoiceFit& other) {
    return !fits(other) && other.tests.distance < kMostDistanceRatio * best.tests.distance;
  });
}

// `few`, and others from all over the batch.
std::vector<int64_t> with_further_tokens(Tokens few, Tokens tokens) {
  std::set<int64_t> chosen(few.begin(), few.end());
  for (size_t i = 0; i < kFurtherScreenTokens; ++i)
    chosen.insert(tokens[i * tokens.size() / kFurtherScreenTokens]);
  return {chosen.begin(), chosen.end()};
}

// Returns the tokens with the largest finite results, or none if that would be all the tokens.
std::vector<int64_t> screen_tokens(const BoundedLayer& layer, Tokens tokens) {
  const size_t count = layer.spec.top_k * layer.spec.intermediate >= kScreenValues ? 1 : 2;
  if (tokens.size() <= count) return {};
  const Tensor& out = require_tensor(layer.submission.outputs, "out");
  std::vector<std::pair<double, int64_t>> by_size(tokens.size());
  parallel_rows(std::ssize(tokens), layer.spec.hidden, [&](int64_t index) {
    const int64_t token = tokens[index];
    const bool finite_input =
        std::ranges::all_of(to_floats(layer.x[token]), [](float value) { return std::isfinite(value); });
    double size = 0;
    for (const float value : to_floats(out[token])) size += std::fabs(value);
    by_size[index] = {std::isfinite(size) && finite_input ? -size : 0, token};
  });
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

Judgement out_of_bounds(const BoundedLayer& layer, Tokens tokens, const ChoiceFit& result,
                        const Evidence& evidence) {
  const Tensor out = require_tensor(layer.submission.outputs, "out").gather(tokens);
  Comparison comparison{"out", layer.spec.scheme.dtype, f32_tensor(out.shape(), result.expected),
                        decoded(float_format(out.dtype()), out)};
  if (std::ssize(tokens) != layer.x.dim(0)) comparison.rows.emplace(tokens.begin(), tokens.end());
  const int64_t first_wrong = std::ranges::find(result.tests.wrong, 1) - result.tests.wrong.begin();
  std::optional<Mismatch> mismatch =
      first_stage_out_of_bounds(layer, tokens, tokens[first_wrong / out[0].size()]);
  if (!mismatch) mismatch = mismatch_at(comparison, result.tests.wrong);
  cause::FailedTest test = result.tests.failure.value();
  test.nearest_quantizer = quantizer_name(layer, result.choices.front());
  Judgement judgement = failed(test, std::move(mismatch.value()), evidence);
  judgement.outcome.failure()->size.times_bound = result.tests.times_bound;
  return judgement;
}

// Leaves in `choices` those that fit every token, or else the nearest.
Judgement judge_tokens(const BoundedLayer& layer, Tokens tokens, std::vector<QuantizerChoice>& choices) {
  const int64_t outputs_per_token = layer.spec.hidden * (layer.spec.unsummed ? layer.spec.top_k : 1);
  const auto batch_size = static_cast<size_t>(std::max<int64_t>(kBatchOutputs / outputs_per_token, 1));
  Evidence evidence;
  std::optional<Judgement> judgement;
  double bound_used = 0;
  double bound_squares = 0;
  double reference_squares = 0;
  bool rejects_zeros = false;
  for (size_t first = 0; first < tokens.size() && !judgement; first += batch_size) {
    const Tokens batch = tokens.subspan(first, std::min(batch_size, tokens.size() - first));
    const std::vector<ChoiceFit> results =
        fit_choices(layer, batch, choices, draws_for(layer.spec, batch.size()));
    const ChoiceFit& best = best_of(results);
    choices = surviving_choices(results);
    evidence.rows += std::ssize(batch);
    evidence.elements += best.tests.bounded;
    bound_used = std::max(bound_used, best.tests.strain);
    bound_squares += best.tests.bound_squares;
    reference_squares += best.tests.reference_squares;
    if (reference_squares > 0) evidence.bound_width = std::sqrt(bound_squares / reference_squares);
    rejects_zeros |= best.tests.rejects_zeros;
    if (!fits(best)) judgement = out_of_bounds(layer, batch, best, evidence);
  }
  if (!judgement) {
    const bool is_blind = !rejects_zeros && (!layer.plan(tokens).empty() ||
                                             zero_routes(layer.spec, layer.routing, tokens).size() > 0);
    judgement = is_blind ? without_signal(evidence) : passed(Verdict::Bounded, evidence);
  }
  judgement->bound_used = bound_used;
  return std::move(*judgement);
}

// The closest choice on a few tokens is judged on all. Only if it does not pass are the others, so `choices`
// may keep some that further tokens would rule out.
Judgement judge_after_screening(const BoundedLayer& layer, Tokens tokens, Tokens few,
                                std::vector<QuantizerChoice>& choices) {
  std::vector<ChoiceFit> screened = fit_choices(layer, few, choices, kFewestDraws);
  if (is_contested(screened))
    screened = fit_choices(layer, with_further_tokens(few, tokens), choices, kFewestDraws);
  choices = surviving_choices(screened);
  std::vector<QuantizerChoice> closest{best_of(screened).choices.front()};
  Judgement judgement = judge_tokens(layer, tokens, closest);
  if (judgement.status() != Status::Fail || choices.size() == 1 || !fits(best_of(screened))) return judgement;
  return judge_tokens(layer, tokens, choices);
}

Judgement judge_with_given_scales(const Submission& submission) {
  const BoundedLayer layer(submission);
  const std::vector<int64_t> tokens = compared_tokens(submission, layer.x.dim(0));
  std::vector<QuantizerChoice> choices = layer.choices();
  // A dynamic per-tensor scale needs all tokens anyway.
  const bool screens = choices.size() > 1 && !layer.needs_act_amax();
  const std::vector<int64_t> few = screens ? screen_tokens(layer, tokens) : std::vector<int64_t>();
  Judgement judgement =
      few.empty() ? judge_tokens(layer, tokens, choices) : judge_after_screening(layer, tokens, few, choices);
  // Codes that the backend is sent say nothing of its own quantizer for x, so they cannot rule one out.
  if (judgement.status() != Status::Fail && !given_x_quantizer(layer.problem, layer.profile))
    judgement.fitting_quantizers = quantizer_names(layer, choices);
  return judgement;
}

// A loader may round the weights' scales to the dtype, and an open GEMM allows both.
std::vector<Profile> with_other_scales(const Submission& submission) {
  const Quantization& weights = layer_spec(submission.test_case.problem).scheme.weights;
  if (weights.scale != &kF32 && !weights.global_scale) return {};
  std::vector<Profile> profiles;
  for (const auto& [first, second] : {std::pair(true, true), {true, false}, {false, true}}) {
    Profile profile = submission.profile;
    if ((first && !profile.is_open(ProfileField::Gemm1)) || (second && !profile.is_open(ProfileField::Gemm2)))
      continue;
    profile.gemm1.rounds_scales ^= first;
    profile.gemm2.rounds_scales ^= second;
    profiles.push_back(std::move(profile));
  }
  return profiles;
}

}  // namespace

Judgement judge_bounded(const Submission& submission) {
  keep_freed_memory(kWorkingBytes);
  Judgement judgement = judge_with_given_scales(submission);
  const Failure* failure = judgement.outcome.failure();
  if (failure == nullptr || failure->size.times_bound.value_or(HUGE_VAL) > kMostStrainOfRoundedScales)
    return judgement;
  for (const Profile& profile : with_other_scales(submission)) {
    Judgement other =
        judge_with_given_scales({submission.test_case, submission.outputs, profile, submission.routing,
                                 submission.tokens, submission.weight_error, submission.arch});
    if (other.status() != Status::Fail) return other;
  }
  return judgement;
}

}  // namespace moecheck
