#include "harness/verdicts/lattice/lattice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "cases/generate/granule.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/interval.h"
#include "harness/verdicts/lattice/arithmetic.h"
#include "harness/verdicts/lattice/route.h"
#include "harness/verdicts/lattice/token.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer_plan.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Every FP8 unit keeps 13 fraction bits or more, and the widest of the others' terms are cut at 23.
constexpr int kFp8Bits = 12;
constexpr int kWideBits = 20;
// A dynamic scale makes codes 448 or 240 times a power of two, which takes so many of those.
constexpr int kDynamicCodeBits = 4;
// An expected 0 may be off by this much of the finest step of any output.
constexpr float kZeroSlack = 0x1p-10F;
// Of the outputs that have a route, at least one in so many must be certified and not zero.
constexpr int64_t kLeastSignal = 16;

// What the routes of one output have in common.
struct Addends {
  uint8_t count = 0;   // that are not zero, up to 3
  bool narrow = true;  // the dtype holds each

  void add(const Tally& route, const Accumulator& accumulator) {
    if (route.mass() > 0 && count < 3) ++count;
    narrow = narrow && route.fits(accumulator);
  }
};

// The sums of the compared rows.
struct Prediction {
  std::vector<Tally> sums;
  Accumulator accumulator;
  const Format* format = &kF32;  // of the output
  int64_t routed = 0;            // how many of the sums some route adds to

  // For sums that outgrow `accumulator`. Empty if a kernel may round those more than once.
  std::vector<Addends> addends;
  bool sums_in_fp32 = false;  // as declared
};

int unit_bits(const Scheme& scheme, const GemmArithmetic& arithmetic) {
  const Format& element = *scheme.activations.element;
  int bits = element.kind == FormatKind::Float && element.bits <= 8 ? kFp8Bits : kWideBits;
  if (const MatrixUnit& unit = find_unit(arithmetic.unit); unit.aligned_bits > 0) {
    bits = std::min({bits, unit.aligned_bits, unit.result_bits});
  }
  return bits;
}

// Runs a layer in certain arithmetic.
class LayerProof {
 public:
  explicit LayerProof(const Submission& submission)
      : submission_(submission),
        problem_(submission.test_case.problem),
        spec_(layer_spec(problem_)),
        plan_(plan_layer(problem_, submission.profile)),
        dtype_(*spec_.scheme.dtype),
        x_(problem_.find("x")),
        accumulator_{&dtype_, dtype_.mantissa_bits + 1},
        unit_{&dtype_, kWideBits} {
    const Profile& profile = submission.profile;
    const Scheme shared = spec_.shared_scheme.value_or(spec_.scheme);
    const auto schemes =
        shared == spec_.scheme ? std::vector{spec_.scheme} : std::vector{spec_.scheme, shared};
    for (const Scheme& scheme : schemes) {
      sites_.emplace_back(scheme, problem_, profile, scheme != spec_.scheme);
      const int bits = std::min(unit_bits(scheme, profile.gemm1), unit_bits(scheme, profile.gemm2)) -
                       (scheme.activations.scaled() ? kDynamicCodeBits : 0);
      accumulator_.bits = std::clamp(bits, 0, accumulator_.bits);
      unit_.bits = std::clamp(bits, 0, unit_.bits);
    }
  }

  Prediction predict() {
    const std::vector<int64_t> compared = compared_tokens(submission_, x_.dim(0));
    const int64_t cells = spec_.unsummed ? spec_.top_k : 1;
    Prediction prediction{std::vector<Tally>(compared.size() * cells * spec_.hidden), accumulator_, &dtype_};
    const Profile& profile = submission_.profile;
    if (!profile.gemm2.narrow_splits && plan_.after_sum.empty())
      prediction.addends.resize(prediction.sums.size());
    prediction.sums_in_fp32 = !may_add_in_dtype(profile) && !spec_.shared_scheme && spec_.zero_experts == 0 &&
                              (!spec_.collective || rounds_at(profile, RoundingPoint::Rank) == Rounds::Never);
    std::vector<uint8_t> routed(compared.size() * cells);
    const Routing routing = submission_.routing ? *submission_.routing : layer_routing(spec_, problem_);
    const auto add = [&](const ExpertRoutes& routes) {
      const std::vector<Tally> results = run_expert(routes);
      const int64_t width = std::ssize(results) / routes.size();
      for (int64_t i = 0; i < routes.size(); ++i) {
        const auto found = std::ranges::lower_bound(compared, routes.tokens[i]);
        if (found == compared.end() || *found != routes.tokens[i]) continue;
        const int64_t cell = (found - compared.begin()) * cells + (spec_.unsummed ? routes.slots[i] : 0);
        routed[cell] = 1;
        for (int64_t col = 0; col < width; ++col) {
          const Tally& result = results[i * width + col];
          prediction.sums[cell * width + col].add(result);
          if (!prediction.addends.empty()) prediction.addends[cell * width + col].add(result, accumulator_);
        }
      }
    };
    const std::vector<ExpertRoutes> experts =
        plan_.with_factors(plan_routes(spec_, problem_, routing, tokens_to_run(compared, routing)));
    const auto separate =
        std::ranges::find_if(experts, [&](const ExpertRoutes& routes) { return is_separate(spec_, routes); });
    std::for_each(experts.begin(), separate, add);
    if (const ExpertRoutes zero = zero_routes(spec_, routing, compared); zero.size() > 0) add(zero);
    prediction.sums =
        prove_token_steps(plan_.after_sum, std::move(prediction.sums), spec_.hidden, accumulator_);
    std::for_each(separate, experts.end(), add);
    prediction.routed = std::ranges::count(routed, 1) * x_.dim(1);
    if (!std::ranges::all_of(sites_, &QuantizationSites::hold))
      prediction.sums.assign(prediction.sums.size(), kUnknownSum);
    return prediction;
  }

 private:
  // A dynamic per-tensor scale ties every token to every other, and x's also to tokens routed elsewhere.
  std::vector<int64_t> tokens_to_run(const std::vector<int64_t>& compared, const Routing& routing) {
    if (std::ranges::none_of(sites_, &QuantizationSites::span_calls)) return compared;
    ExpertRoutes all;
    const bool weighted = plan_.routed.weighs_input();
    const int64_t slots = weighted ? spec_.top_k : 1;
    for (int64_t route = 0; route < x_.dim(0) * slots; ++route) {
      const int32_t id = routing.ids.values<int32_t>()[route];
      if (weighted && (id < 0 || id >= spec_.experts)) continue;
      all.tokens.push_back(route / slots);
      all.weights.push_back(routing.weights.values<float>()[route]);
    }
    const std::span<const RouteStep> up_to_codes =
        std::span(plan_.routed.steps).first(plan_.routed.before(Half::First).size() + 1);
    for (QuantizationSites& sites : sites_) proof_of(all, sites).run(up_to_codes, {}, inputs(all));
    return count_up(x_.dim(0));
  }

  std::vector<Certain> inputs(const ExpertRoutes& routes) const {
    std::vector<Certain> x = certain_rows(x_.gather(routes.tokens));
    if (plan_.before_routes.empty() || is_separate(spec_, routes)) return x;
    std::vector<Tally> sums(x.size());
    for (size_t i = 0; i < x.size(); ++i) sums[i].add(x[i].value, x[i].noise);
    return totals(prove_token_steps(plan_.before_routes, std::move(sums), x_.dim(1), accumulator_),
                  accumulator_);
  }

  RouteProof proof_of(const ExpertRoutes& routes, QuantizationSites& sites) const {
    return {spec_, routes, {accumulator_, unit_}, sites, submission_.weight_error > 0 && !routes.shared()};
  }

  // What each route adds to the output.
  std::vector<Tally> run_expert(const ExpertRoutes& routes) {
    if (routes.local == kZeroExperts)
      return proof_of(routes, sites_.front()).run_zero_experts(inputs(routes));
    return proof_of(routes, routes.shared() ? sites_.back() : sites_.front())
        .run(plan_.of(routes).steps, load_expert(spec_, problem_, routes.local), inputs(routes));
  }

  const Submission& submission_;
  const Problem& problem_;
  const LayerSpec& spec_;
  const LayerPlan plan_;
  const Format& dtype_;
  Tensor x_;
  Accumulator accumulator_;
  Accumulator unit_;                      // the narrowest legal matrix unit
  std::vector<QuantizationSites> sites_;  // of the routed experts, then of a shared one in another scheme
};

Prediction predict_gemm(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const Scheme scheme = scheme_of(problem).value();
  const Format& dtype = *scheme.dtype;
  const auto [a, b] = gemm_operands(problem);
  const GemmArithmetic& arithmetic = submission.profile.gemm1;
  Accumulator accumulator{&kF32, unit_bits(scheme, arithmetic)};
  if (arithmetic.narrow_splits) accumulator = {&dtype, std::min(accumulator.bits, dtype.mantissa_bits + 1)};
  const std::vector<Certain> rows =
      certain_values(gather_rows(a, compared_tokens(submission, a.rows)), dtype);
  std::vector<Tally> sums = tally_products(rows, b, dtype, accumulator);
  const int64_t count = std::ssize(sums);
  return {std::move(sums), accumulator, &kF32, count};
}

// A sum that outgrows the dtype is still certain if every legal kernel rounds it exactly once: when it has
// one route, or when its routes are exact and are only two, or are added in fp32.
Certain certify_rounding(const Tally& sum, const Addends& addends, const Prediction& prediction) {
  const bool once = addends.count == 1 || (addends.narrow && (addends.count == 2 || prediction.sums_in_fp32));
  const Certain total = sum.total({prediction.format, kWideBits});
  if (!once || !total.known()) return Certain::unknown();
  const float low = round_to(*prediction.format, double{total.value} - 2.0 * total.noise);
  const float high = round_to(*prediction.format, double{total.value} + 2.0 * total.noise);
  return low == high && low != 0 ? Certain{low} : Certain::unknown();
}

// The value that every legal kernel gives; only a 0 keeps its noise.
Certain certify(int64_t index, const Prediction& prediction) {
  const Tally& sum = prediction.sums[index];
  if (!prediction.addends.empty() && !sum.fits(prediction.accumulator))
    return certify_rounding(sum, prediction.addends[index], prediction);
  const Certain total = sum.total(prediction.accumulator);
  if (!total.known() || total.noise == 0) return total;
  // Roundings on the way can at most double the noise.
  const float noise = 2 * total.noise;
  if (total.value == 0) return noise * 8 <= sum.granule ? Certain{0, noise} : Certain::unknown();
  const double gap_below = ulp(*prediction.format, std::nextafter(std::fabs(total.value), 0.0F));
  return 2 * noise < gap_below ? Certain{total.value} : Certain::unknown();
}

}  // namespace

Judgement judge_lattice(const Submission& submission) {
  const Op op = op_of(submission.test_case.problem);
  if (op != Op::MoeLayer && op != Op::Gemm) return {Skipped{"only moe_layer and gemm have lattices"}};
  const Prediction prediction = op == Op::Gemm ? predict_gemm(submission) : LayerProof(submission).predict();
  const Tensor output = compared_rows(submission, require_tensor(submission.outputs, "out"));
  const std::vector<float> actual = to_floats(output);
  if (actual.size() != prediction.sums.size())
    throw std::logic_error("judge_lattice: 'out' has the wrong shape");

  float finest = Tally().granule;
  for (const Tally& sum : prediction.sums) finest = std::min(finest, sum.granule);
  const float slack = std::isfinite(finest) ? finest * kZeroSlack : 0;
  std::vector<float> expected = actual;  // where nothing is certified, nothing differs
  std::vector<uint8_t> wrong(actual.size());
  Evidence evidence;
  int64_t signal = 0;
  int64_t last_row = -1;
  for (int64_t i = 0; i < std::ssize(actual); ++i) {
    const Certain certified = certify(i, prediction);
    if (!certified.known()) continue;
    expected[i] = certified.value;
    const float allowed = certified.value == 0 ? std::max(certified.noise, slack) : 0;
    wrong[i] = std::fabs(actual[i] - certified.value) <= allowed ? 0 : 1;
    signal += certified.value != 0 ? 1 : 0;
    ++evidence.elements;
    const int64_t row = i / (output.size() / output.dim(0));
    if (std::exchange(last_row, row) != row) ++evidence.rows;
  }

  const Comparison comparison{"out", prediction.format, f32_tensor(output.shape(), expected),
                              f32_tensor(output.shape(), actual), submission.tokens};
  if (std::optional<Mismatch> mismatch = mismatch_at(comparison, wrong))
    return failed(cause::FailedTest{.verdict = Verdict::Lattice}, std::move(*mismatch), evidence);
  if (signal > 0 && signal * kLeastSignal >= prediction.routed) return passed(Verdict::Lattice, evidence);
  return {Skipped{fmt::format("too little is certain: {} of {} routed outputs are certified and not zero",
                              signal, prediction.routed),
                  evidence}};
}

Judgement judge_lattice_first(const Submission& submission, Judgement (*bound)(const Submission&)) {
  if (!submission.test_case.lattice ||
      !keeps_short_values(submission.profile, activation_of(submission.test_case.problem)))
    return bound(submission);
  Judgement lattice = judge_lattice(submission);
  if (lattice.status() == Status::Skipped) return bound(submission);
  const int64_t compared = compared_rows(submission, require_tensor(submission.outputs, "out")).size();
  if (lattice.status() == Status::Fail || lattice.outcome.evidence().elements == compared) return lattice;
  Judgement rest = bound(submission);
  return rest.status() == Status::Fail ? rest : lattice;
}

}  // namespace moecheck
