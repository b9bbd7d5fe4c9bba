#include "harness/verdicts/bound/common_gain.h"

#include <algorithm>
#include <cmath>

#include "harness/median.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

constexpr int64_t kFewestRowsForGain = 8;
constexpr int64_t kMostRowsForGain = 64;
// A narrower bound finds such a gain by itself.
constexpr double kWidthThatHidesGain = 0.02;
// The median gain may be kLeastGainLimit, plus kErrorsOfFault of its standard errors, plus twice the largest
// gain that a legal kernel shows beyond kErrorsOfChance of them. All three are fitted with
// verdict_rates_test.
constexpr double kLeastGainLimit = 0x1p-7;
constexpr double kErrorsOfChance = 3;
constexpr double kErrorsOfFault = 6;

// The rows' slopes of one output's error on another.
struct RowGains {
  double median = 0;
  double error = HUGE_VAL;    // the median's standard error
  double scatter = HUGE_VAL;  // the median row's relative error, less its gain

  double beyond_chance() const { return std::max(std::fabs(median) - kErrorsOfChance * error, 0.0); }
};

RowGains row_gains(const Tensor& values, const Tensor& base) {
  std::vector<double> gains;
  std::vector<double> scatters;
  for (int64_t row = 0; row < base.dim(0); ++row) {
    const std::vector<float> own = to_floats(values[row]);
    const std::vector<float> other = to_floats(base[row]);
    double products = 0;
    double own_squares = 0;
    double squares = 0;
    for (size_t i = 0; i < own.size(); ++i) {
      products += double{own[i]} * other[i];
      own_squares += double{own[i]} * own[i];
      squares += double{other[i]} * other[i];
    }
    const double slope = products / squares;
    // Equal rows err alike, so they count once.
    if (!std::isfinite(slope + own_squares) || std::ranges::count(gains, slope - 1) > 0) continue;
    gains.push_back(slope - 1);
    scatters.push_back(std::sqrt(std::max(own_squares / squares - slope * slope, 0.0)));
  }
  if (std::ssize(gains) < kFewestRowsForGain) return {};
  const double median = median_of(gains);
  for (double& gain : gains) gain = std::fabs(gain - median);
  // For normal errors, a median's standard error over their median deviation, times the root of their number.
  constexpr double kErrorOfMedian = 1.86;
  return {median, kErrorOfMedian * median_of(gains) / std::sqrt(static_cast<double>(gains.size())),
          median_of(scatters)};
}

// One legal kernel for each habit that could move all rows the same way. The first is the most common.
std::vector<Profile> telling_kernels(const Submission& submission) {
  using enum RoundingPoint;
  const Problem& problem = submission.test_case.problem;
  const Scheme& scheme = layer_spec(problem).scheme;
  const Profile common{.round = {Gemm1, Act, Out}};
  std::vector<Profile> kernels{
      common,
      {},
      {.round = {Gemm1, ActFn, Act, Weighted, Out}},
      {.round = {Weight, Gemm1, Bias, ActSteps, ActFn, Act, Gemm2, Weighted, Routed, Out},
       .combine = Combine::BySlot}};
  for (const auto quantizer : {&Profile::x_quant, &Profile::act_quant})
    kernels.emplace_back(common).*quantizer = "none";
  for (const std::string& variant :
       legal_quantizers(scheme.activations, static_cast<bool>(problem.find("x_scale")))) {
    kernels.emplace_back(common).x_quant = variant;
    kernels.back().act_quant = variant;
  }
  std::vector<GemmArithmetic> gemms{{.rounds_scales = true}};
  for (const MatrixUnit* unit : units_for(scheme)) {
    if (unit->software() || !is_on_device(*unit, submission.arch)) continue;
    for (const Scaling scaling : {Scaling::Block, Scaling::Dequantize, Scaling::None}) {
      const GemmArithmetic gemm{.unit = std::string(unit->name), .scaling = scaling};
      if (accepts(gemm, scheme)) gemms.push_back(gemm);
    }
  }
  for (const GemmArithmetic& gemm : gemms) {
    kernels.emplace_back(common).gemm1 = gemm;
    kernels.back().gemm2 = gemm;
  }
  return kernels;
}

bool may_hide_gain(const Submission& submission, const Evidence& evidence) {
  const Problem& problem = submission.test_case.problem;
  const LayerSpec& spec = layer_spec(problem);
  const Format* codes = spec.scheme.activations.element;
  // Codes of 4 bits have gains of their own, and so may whatever must be declared.
  return evidence.bound_width > kWidthThatHidesGain && spec.scheme.activations.scaled() && codes != &kE2m1 &&
         problem.find("x").dim(0) >= kFewestRowsForGain &&
         check_legal(submission.profile, problem, submission.arch).extras.empty();
}

}  // namespace

std::optional<Judgement> find_common_gain(const Submission& submission, const Evidence& evidence) {
  if (!may_hide_gain(submission, evidence)) return std::nullopt;
  const Problem& problem = submission.test_case.problem;
  const int64_t tokens = problem.find("x").dim(0);
  std::vector<int64_t> rows(std::min(tokens, kMostRowsForGain));
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = i * tokens / std::ssize(rows);
  const Tensor out = require_tensor(submission.outputs, "out").gather(rows);
  std::vector<Tensor> legal;
  for (const Profile& kernel : telling_kernels(submission)) {
    legal.push_back(run_layer(problem, kernel, {.routing = submission.routing, .tokens = rows}).at("out"));
    if (legal.size() == 1 && std::fabs(row_gains(out, legal.back()).median) <= kLeastGainLimit)
      return std::nullopt;
  }
  const Tensor& nearest =
      *std::ranges::min_element(legal, {}, [&](const Tensor& each) { return row_gains(out, each).scatter; });
  double legal_gain = 0;
  for (const Tensor& other : legal)
    legal_gain = std::max(legal_gain, row_gains(other, nearest).beyond_chance());
  const RowGains found = row_gains(out, nearest);
  const double limit = kLeastGainLimit + 2 * legal_gain + kErrorsOfFault * found.error;
  if (!(std::fabs(found.median) > limit)) return std::nullopt;

  const Format& dtype = *layer_spec(problem).scheme.dtype;
  const Comparison comparison{"out", &dtype, decoded(dtype, nearest), decoded(dtype, out), rows};
  Judgement judgement = failed({.test = cause::FailedTest::Test::Gain,
                                .verdict = Verdict::Bounded,
                                .gain = 1 + found.median,
                                .gain_limit = limit},
                               compare_bits(comparison).value(), evidence);
  judgement.outcome.failure()->size.times_bound = std::fabs(found.median) / limit;
  return judgement;
}

}  // namespace moecheck
