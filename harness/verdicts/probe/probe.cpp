#include "harness/verdicts/probe/probe.h"

#include <algorithm>
#include <map>

#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// An output is held closely if its legal values are not zero and lie within this share of each other.
constexpr float kClose = 0.03F;
constexpr double kFewestClose = 0.05;
// Rules are ranked on so many tokens.
constexpr size_t kRankingTokens = 6;

// The narrowest accumulator that this kernel may have. Activations of 4 bits may be widened to FP8.
int least_fraction_bits(const Submission& submission, const Scheme& scheme, const GemmArithmetic& declared) {
  int bits = std::min(kF32.mantissa_bits, fraction_bits(find_unit(declared.unit)));
  if (declared.narrow_splits && declared.splits > 1) bits = std::min(bits, scheme.dtype->mantissa_bits - 1);
  if (!scheme.activations.scaled() || scheme.activations.element == &kInt8) return bits;
  for (const MatrixUnit* unit : units_for(find_scheme("fp8_tensor", {.fnuz = scheme.fnuz}))) {
    if (is_on_device(*unit, submission.arch)) bits = std::min(bits, fraction_bits(*unit));
  }
  return bits;
}

struct ProbeRoute {
  int64_t slot;
  int64_t local;
  LegalValues weight;
};

// How some rows of `out` compare with their legal values.
struct ProbeTally {
  std::vector<float> nearest;
  std::vector<uint8_t> wrong;
  int64_t compared = 0;
  int64_t close = 0;
  int64_t served = 0;  // outputs that have a route

  int64_t wrong_count() const { return std::ranges::count(wrong, 1); }
};

class ProbeJudge {
 public:
  ProbeJudge(const Submission& submission, const std::optional<TrialGain>& gain)
      : submission_(submission),
        problem_(submission.test_case.problem),
        spec_(layer_spec(problem_)),
        plan_(plan_layer(problem_, submission.profile)),
        x_(problem_.find("x")),
        out_(require_tensor(submission.outputs, "out")),
        tokens_(compared_tokens(submission, x_.dim(0))),
        setting_{spec_.activation, Grid(*spec_.scheme.dtype), gain} {}

  Judgement judge() {
    if (!is_modelled() || !load_routes()) return {Skipped{"the layer is no probe"}};
    const Profile& profile = submission_.profile;
    const auto x_rules =
        quantizer_rules(plan_.routed.quantizer(Half::First),
                        profile.is_open(ProfileField::XQuant) && !plan_.routed.takes_senders_codes());
    const auto h_rules =
        quantizer_rules(plan_.routed.quantizer(Half::Second), profile.is_open(ProfileField::ActQuant));
    return judgement_of(best_tally(x_rules, h_rules));
  }

 private:
  bool is_modelled() const {
    const bool scales_weighted_x = plan_.routed.weighs_input() && plan_.needs_tensor_amax(Half::First);
    return plan_.before_routes.empty() && plan_.after_sum.empty() && spec_.routed_scale == 1 &&
           !spec_.shared_scheme && spec_.zero_experts == 0 && !scales_weighted_x &&
           spec_.rank_scales() != RankScales::Own &&
           keeps_short_values(submission_.profile, spec_.activation) &&
           std::ranges::all_of(plan_.routed.steps, has_few_values);
  }

  // Whether every expert in use is sparse.
  bool load_routes() {
    const Routing routing = submission_.routing ? *submission_.routing : layer_routing(spec_, problem_);
    const std::vector<int64_t> tokens = plan_.needs_tensor_amax(Half::Second) ? count_up(x_.dim(0)) : tokens_;
    const int first_bits = least_fraction_bits(submission_, spec_.scheme, submission_.profile.gemm1);
    const int second_bits = least_fraction_bits(submission_, spec_.scheme, submission_.profile.gemm2);
    routes_.resize(x_.dim(0));
    for (const ExpertRoutes& routes : plan_routes(spec_, problem_, routing, tokens)) {
      const Expert expert = load_expert(spec_, problem_, routes.local);
      auto first = SparseProduct::of(expert.w13, expert.b13, *spec_.scheme.dtype, first_bits);
      auto second = SparseProduct::of(expert.w2, expert.b2, *spec_.scheme.dtype, second_bits);
      if (!first || !second) return false;
      experts_.emplace(routes.local, SparseExpert{std::move(*first), std::move(*second)});
      for (int64_t i = 0; i < routes.size(); ++i) {
        const float weight = routes.weights[i];
        const auto error = static_cast<float>(submission_.weight_error) * std::fabs(weight);
        const LegalValues values(ValueRange{weight, weight}.widened(error));
        routes_[routes.tokens[i]].push_back(
            {routes.slots[i], routes.local, values.maybe_rounded(setting_.dtype)});
      }
    }
    return true;
  }

  LegalValues x_amax() const {
    return LegalValues(plan_.needs_tensor_amax(Half::First) ? largest_magnitude(to_floats(x_)) : 0);
  }

  LegalValues h_amax(const RouteSetting& setting) const {
    if (!plan_.needs_tensor_amax(Half::Second)) return LegalValues(0);
    std::vector<LegalValues> by_token(routes_.size(), LegalValues(0));
    parallel_for(std::ssize(routes_), [&](int64_t token) {
      for (const ProbeRoute& route : routes_[token]) {
        by_token[token] =
            largest_of(route_values(setting, plan_.routed.before(Half::Second), experts_.at(route.local),
                                    route.weight, to_floats(x_[token])),
                       by_token[token]);
      }
    });
    return largest_of(by_token);
  }

  // Returns the tally of the pair of rules that fits best. Only pairs that fit a few tokens are tried on all.
  ProbeTally best_tally(const std::vector<QuantizerRule>& x_rules,
                        const std::vector<QuantizerRule>& h_rules) const {
    std::optional<ProbeTally> best;
    std::vector<int64_t> few(std::min(kRankingTokens, tokens_.size()));
    for (size_t i = 0; i < few.size(); ++i) few[i] = tokens_[(i + 1) * tokens_.size() / few.size() - 1];
    std::optional<std::pair<int64_t, RouteSetting>> nearest;
    for (const QuantizerRule& x_rule : x_rules) {
      RouteSetting setting = setting_;
      setting.rules = {&x_rule, &h_rules.front()};
      setting.tensor_amax[0] = x_amax();
      setting.tensor_amax[1] = h_amax(setting);
      for (const QuantizerRule& h_rule : h_rules) {
        setting.rules[1] = &h_rule;
        const int64_t wrong = compare(setting, few).wrong_count();
        if (!nearest || wrong < nearest->first) nearest = {wrong, setting};
        if (wrong > 0) continue;
        ProbeTally tally = compare(setting, tokens_);
        if (!best || tally.wrong_count() < best->wrong_count()) best = std::move(tally);
        if (best->wrong_count() == 0) return *best;
      }
    }
    return best ? *best : compare(nearest.value().second, tokens_);
  }

  // Two terms have one sum. More may be added in any order, with a rounding after each add.
  LegalValues sum_of(const std::vector<std::vector<LegalValues>>& routes, int64_t column) const {
    LegalValues sum(0);
    int terms = 0;
    float size = 0;
    for (const std::vector<LegalValues>& route : routes) {
      const float largest = route[column].hull().largest();
      if (largest == 0) continue;
      sum = terms++ == 0 ? route[column] : sum + route[column];
      size += largest;
    }
    const float error = terms > 2 && std::isfinite(size)
                            ? static_cast<float>(terms - 2) * setting_.dtype.half_step(size * 1.1F)
                            : 0;
    const LegalValues stored =
        sum.map([=](ValueRange range) { return range.widened(error); }).rounded(setting_.dtype);
    // A partial sum may overflow where the whole does not.
    return size < setting_.dtype.largest() ? stored.maybe_rounded(setting_.dtype) : LegalValues(kUnbounded);
  }

  ProbeTally compare_token(const RouteSetting& setting, int64_t token) const {
    const std::vector<float> x = to_floats(x_[token]);
    ProbeTally tally{to_floats(out_[token]), std::vector<uint8_t>(out_[token].size())};
    if (!std::ranges::all_of(x, [](float value) { return std::isfinite(value); })) return tally;
    std::vector<std::vector<std::vector<LegalValues>>> sums(spec_.unsummed ? spec_.top_k : 1);
    for (const ProbeRoute& route : routes_[token])
      sums[spec_.unsummed ? route.slot : 0].push_back(
          route_values(setting, plan_.routed.steps, experts_.at(route.local), route.weight, x));
    for (int64_t i = 0; i < std::ssize(tally.nearest); ++i) {
      const LegalValues legal = sum_of(sums[i / spec_.hidden], i % spec_.hidden);
      tally.served += sums[i / spec_.hidden].empty() ? 0 : 1;
      if (!legal.finite()) continue;
      const float actual = tally.nearest[i];
      tally.nearest[i] = legal.nearest(std::isfinite(actual) ? actual : legal.hull().low);
      tally.wrong[i] = tally.nearest[i] != actual;
      ++tally.compared;
      tally.close += legal.hull().high - legal.hull().low < kClose * legal.hull().smallest() ? 1 : 0;
    }
    return tally;
  }

  ProbeTally compare(const RouteSetting& setting, std::span<const int64_t> tokens) const {
    std::vector<ProbeTally> rows(tokens.size());
    parallel_for(std::ssize(tokens), [&](int64_t i) { rows[i] = compare_token(setting, tokens[i]); });
    ProbeTally all;
    for (const ProbeTally& row : rows) {
      all.nearest.insert(all.nearest.end(), row.nearest.begin(), row.nearest.end());
      all.wrong.insert(all.wrong.end(), row.wrong.begin(), row.wrong.end());
      all.compared += row.compared;
      all.close += row.close;
      all.served += row.served;
    }
    return all;
  }

  Judgement judgement_of(const ProbeTally& tally) const {
    const Evidence evidence{std::ssize(tokens_), tally.compared};
    const Format& dtype = *spec_.scheme.dtype;
    const Tensor actual = decoded(dtype, compared_rows(submission_, out_));
    if (auto mismatch = mismatch_at(
            {"out", &dtype, f32_tensor(actual.shape(), tally.nearest), actual, submission_.tokens},
            tally.wrong))
      return failed(cause::FailedTest{cause::FailedTest::Test::Values, Verdict::Probe}, std::move(*mismatch),
                    evidence);
    if (tally.close == 0 ||
        static_cast<double>(tally.close) < kFewestClose * static_cast<double>(tally.served))
      return {Skipped{"too few outputs are held closely"}};
    return passed(Verdict::Probe, evidence);
  }

  const Submission& submission_;
  const Problem& problem_;
  const LayerSpec& spec_;
  const LayerPlan plan_;
  const Tensor x_;
  const Tensor out_;
  const std::vector<int64_t> tokens_;
  const RouteSetting setting_;
  std::map<int64_t, SparseExpert> experts_;
  std::vector<std::vector<ProbeRoute>> routes_;  // by token
};

}  // namespace

Judgement judge_probe(const Submission& submission, const std::optional<TrialGain>& gain) {
  return ProbeJudge(submission, gain).judge();
}

}  // namespace moecheck
