#include "harness/verdicts/routing/bounds.h"

#include <algorithm>
#include <cmath>

#include "reference/formats/convert.h"
#include "reference/functions/elementary.h"
#include "reference/ops/problem.h"
#include "reference/routing/router_inputs.h"

namespace moecheck::valid_set {
namespace {

// The relative error of one fp32 rounding.
constexpr double kRounding = 0x1p-24;
// Fast exponentials, reciprocals and square roots are each within two ulps, and a score takes up to three.
constexpr double kFunctionError = 12 * kRounding;
// A fast exp(a) is exp2(a * log2(e)). The constant, the product and the difference that gave a each round,
// so its relative error grows by this much for each unit of a.
constexpr double kExponentError = 3 * kRounding;
// Subnormals may be flushed, and a fast division by more than 2^126 gives 0.
constexpr double kFlushed = 0x1p-125;
// 0.5 tanh(l/2) + 0.5 and log(1 + exp(l)) cancel for negative l, which leaves an absolute error: two ulps
// of tanh near 1, and that of CUDA's __logf near 1. It is legal until it costs more than a bf16 step.
constexpr double kSigmoidCancellation = 0x1p-23;
constexpr double kSoftplusCancellation = 0x1p-21;
constexpr double kMostCancellation = 0x1p-7;
// Kernels add this to a sum of scores whether or not the model does.
constexpr double kCustomaryEps = 1e-20;

constexpr Range kUndefined{-kInfinity, kInfinity};

Range hull(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }
Range shifted(Range range, double by) { return {range.low + by, range.high + by}; }
Range rounded(const Format& format, Range range) {
  return {round_to(format, range.low), round_to(format, range.high)};
}
Range maybe_rounded(const Format& format, Range range) { return hull(range, rounded(format, range)); }

Range scaled(Range range, double by) {
  if (range.undefined()) return range;
  return hull({range.low * by, range.low * by}, {range.high * by, range.high * by});
}

Range widened(Range range, double relative) {
  const auto margin = [&](double end) {
    return std::isfinite(end) ? std::abs(end) * relative + kFlushed : 0;
  };
  return {range.low - margin(range.low), range.high + margin(range.high)};
}

// The image of `range` under a rising, non-negative function that is computed within error(x, value).
template <typename Function, typename Error>
Range image(Range range, Function function, Error error) {
  const double low = function(range.low);
  const double high = function(range.high);
  return {std::max(0.0, low - error(range.low, low) - kFlushed), high + error(range.high, high) + kFlushed};
}

// The relative error of a function of exp(argument). Past fp32's range the result is 0 or 1 anyway.
double exp_error(double argument) {
  return kFunctionError + kExponentError * std::min(std::abs(argument), 256.0);
}

auto cancelling_error(double cancellation) {
  return [cancellation](double logit, double value) {
    return value * exp_error(std::min(logit, 0.0)) + std::min(cancellation, value * kMostCancellation);
  };
}

Range sigmoid(Range logit) {
  return image(
      logit, [](double l) { return 1 / (1 + portable_exp(-l)); }, cancelling_error(kSigmoidCancellation));
}

Range sqrt_softplus(Range logit) {
  const Range softplus = image(
      logit, [](double l) { return std::max(l, 0.0) + portable_log1p(portable_exp(-std::abs(l))); },
      cancelling_error(kSoftplusCancellation));
  return {std::sqrt(softplus.low), std::sqrt(softplus.high)};
}

// Each value over the sum of all plus `eps`, or over the larger of the two. `error` is what the sum's last
// rounding adds to that of its additions.
Ranges normalized(Ranges values, Range eps, double error) {
  Range sum;
  double magnitude = 0;
  for (const Range& value : values) {
    sum = {sum.low + value.low, sum.high + value.high};
    magnitude += std::max(std::abs(value.low), std::abs(value.high));
  }
  const bool non_negative = std::ranges::all_of(values, [](Range value) { return value.low >= 0; });
  const double sum_error = static_cast<double>(values.size()) * kRounding + error;
  const Range divisor{sum.low - magnitude * sum_error, sum.high + eps.high + magnitude * sum_error};
  const bool may_be_zero = non_negative ? sum.low + eps.low == 0 : divisor.holds(0);
  if (may_be_zero || !std::isfinite(magnitude)) return Ranges(values.size(), kUndefined);

  for (Range& value : values) {
    if (non_negative) {
      // A share is least when its own term is least and all the others are largest.
      const double spread = value.high - value.low;
      value = widened({value.low / (std::max(sum.high - spread, value.low) + eps.high + kFlushed),
                       value.high / std::max(sum.low + spread, eps.low)},
                      sum_error + kFunctionError);
      value.low = std::max(value.low, 0.0);
    } else {
      value = widened(hull(scaled(value, 1 / divisor.low), scaled(value, 1 / divisor.high)), kFunctionError);
    }
  }
  return values;
}

Ranges softmax(Ranges logits) {
  const double largest = std::ranges::max(logits, {}, &Range::high).high;
  const bool any_nan = std::ranges::any_of(logits, [](Range logit) { return std::isnan(logit.high); });
  if (any_nan || !std::isfinite(largest)) return Ranges(logits.size(), kUndefined);
  // Some kernels scale by log2(e) before they subtract, so the size of the largest logit counts too.
  const auto error = [&](double difference, double value) {
    return value * (exp_error(difference) + exp_error(largest));
  };
  for (Range& logit : logits) logit = image(shifted(logit, -largest), portable_exp, error);
  return normalized(std::move(logits), {}, 0);
}

// The weight is least if every rival that may be within the margin is, and largest if only those count that
// must. A chosen rival counts only if it comes after this expert.
Range sparse_mixer_weight(const Ranges& logits, std::span<const int64_t> ids, int64_t id, double jitter) {
  const Range own = logits[id];
  Ranges possible{own};
  Ranges certain{own};
  for (int64_t other = 0; other < std::ssize(logits); ++other) {
    const Range rival = logits[other];
    const bool chosen = std::ranges::count(ids, other) > 0;
    if (other == id || rival.high == -kInfinity || (chosen && rival.low > own.high)) continue;
    const double largest = std::max({std::abs(rival.low), std::abs(rival.high), own.high});
    const double least =
        std::max(rival.holds(0) ? 0 : std::min(std::abs(rival.low), std::abs(rival.high)), own.low);
    // Models compute the margin in the logits' 16 bits.
    const double blur = 3 * ulp(kBf16, 1);
    if (own.low - rival.high <= 2 * jitter * largest * (1 + blur)) possible.push_back(rival);
    if (own.high - rival.low <= 2 * jitter * least * (1 - blur) && (!chosen || rival.high < own.low))
      certain.push_back(rival);
  }
  return hull(softmax(std::move(possible)).front(), softmax(std::move(certain)).front());
}

std::vector<double> row_norms(const Tensor& matrix) {
  std::vector<double> norms(matrix.dim(0));
  for (int64_t row = 0; row < matrix.dim(0); ++row) {
    for (const double value : to_floats(matrix[row])) norms[row] += value * value;
    norms[row] = std::sqrt(norms[row]);
  }
  return norms;
}

const Format& layer_dtype(const Problem& problem) {
  const Tensor input = problem.find("x") ? problem.find("x") : problem.find("logits");
  return input.dtype() == DType::F16 ? kFp16 : kBf16;
}

void add_once(std::vector<const Format*>& formats, const Format* format) {
  if (std::ranges::find(formats, format) == formats.end()) formats.push_back(format);
}

// The softmax of the largest logits equals the largest of the softmax, renormalized. Kernels use either, and
// the second ties wherever the first does.
Router widest_form(Router router, const Problem& problem) {
  if (router.score == Score::None && router.post == Normalization::Softmax && router.n_group == 1 &&
      router.score_dtype == &kF32 && !router.zero_nonfinite_scores && !problem.find("bias") &&
      !problem.find("tid2eid")) {
    router.score = Score::Softmax;
    router.post = Normalization::Sum;
    router.eps = 0;
  }
  return router;
}

}  // namespace

RouterBounds::RouterBounds(const Problem& problem, const Router& router)
    : router_(widest_form(router, problem)),
      unrounded_logits_(router_logits(Router(), problem)),
      bias_(selection_bias(router, problem, unrounded_logits_.dim(1))),
      expert_scales_(expert_scales(problem, unrounded_logits_.dim(1))),
      logit_formats_{&kF32},
      weight_formats_{router.weight_dtype} {
  const Format* dtype = &layer_dtype(problem);
  add_once(weight_formats_, dtype);
  logits_ = unrounded_logits_.clone();
  if (const Tensor given = problem.find("logits")) {
    // Logits are a stage of a layer, which may round them; for the op `route` they are the input.
    if (problem.experts && given.dtype() == DType::F32) add_once(logit_formats_, dtype);
    return;
  }
  round_all(*router.logits_dtype, logits_.mutable_values<float>());
  add_once(logit_formats_, dtype);
  add_once(logit_formats_, router.logits_dtype);
  hidden_ = problem.find("x").dim(1);
  token_norms_ = row_norms(problem.find("x"));
  expert_norms_ = row_norms(problem.find("router_weight"));
  const Tensor linear_bias = problem.find("router_bias");
  linear_bias_ = linear_bias ? to_floats(linear_bias) : std::vector<float>(expert_norms_.size());
}

Ranges RouterBounds::logit_ranges(int64_t token, const Format& format) const {
  const Tensor row = unrounded_logits_[token];
  Ranges ranges;
  for (const double logit : row.values<float>()) ranges.push_back(rounded(format, {logit, logit}));
  if (token_norms_.empty()) return ranges;

  const auto n = static_cast<double>(hidden_);
  for (size_t e = 0; e < ranges.size(); ++e) {
    const double logit = row.values<float>()[e];
    const double bias = linear_bias_[e];
    if (!std::isfinite(logit)) continue;
    // In any order, a partial sum is at most the product of the norms, and n roundings of such sums add up
    // as sqrt(n). A matrix unit truncates instead, which shrinks the result by under half an ulp a product.
    const double error = 2 * kRounding *
                         (std::sqrt(n) * (token_norms_[token] * expert_norms_[e] + std::abs(bias)) +
                          n / 2 * (std::abs(logit - bias) + std::abs(bias)));
    const Range sum{logit - error, logit + error};
    ranges[e] = rounded(format, sum);
    if (bias != 0) {  // it may be added before the rounding, after it, or between two
      ranges[e] = hull(ranges[e], maybe_rounded(format, shifted(rounded(format, shifted(sum, -bias)), bias)));
    }
  }
  return ranges;
}

Ranges RouterBounds::score_ranges(const Ranges& logits) const {
  Ranges scores = router_.score == Score::Softmax ? softmax(logits) : logits;
  for (Range& score : scores) {
    if (router_.score == Score::Sigmoid && !std::isnan(score.low)) score = sigmoid(score);
    if (router_.score == Score::SqrtSoftplus && score.low < kInfinity) score = sqrt_softplus(score);
    score = router_.score_dtype == &kF32 ? score : rounded(*router_.score_dtype, score);
    if (router_.zero_nonfinite_scores && !std::isfinite(score.high)) score = {};
  }
  return scores;
}

std::vector<Reading> RouterBounds::readings(int64_t token) const {
  const bool nonfinite_is_defined = router_.zero_nonfinite_scores && token_norms_.empty();
  std::vector<Reading> result;
  for (const Format* format : logit_formats_) {
    Reading reading{.logits = logit_ranges(token, *format)};
    const bool finite = std::ranges::all_of(reading.logits, [](Range l) { return l.high < kInfinity; }) &&
                        std::ranges::any_of(reading.logits, [](Range l) { return l.high > -kInfinity; });
    if (!finite && !nonfinite_is_defined) {
      if (result.empty()) break;
      continue;  // only the rounding overflowed
    }
    reading.choices = reading.scores = score_ranges(reading.logits);
    for (size_t e = 0; e < bias_.size(); ++e) {
      reading.choices[e] = maybe_rounded(kF32, shifted(reading.scores[e], bias_[e]));
    }
    result.push_back(std::move(reading));
  }
  return result;
}

Ranges RouterBounds::weights(const Reading& reading, std::span<const int64_t> ids) const {
  const Format& narrow = *router_.score_dtype;
  Ranges weights;
  for (const int64_t id : ids) {
    weights.push_back(router_.score == Score::SparseMixer
                          ? sparse_mixer_weight(reading.scores, ids, id, router_.eps)
                          : reading.scores[id]);
  }
  if (router_.post == Normalization::Softmax) weights = softmax(std::move(weights));
  if (router_.post == Normalization::Sigmoid) std::ranges::transform(weights, weights.begin(), sigmoid);
  if (router_.post == Normalization::Sum) {
    weights = normalized(std::move(weights), {router_.eps, std::max<double>(router_.eps, kCustomaryEps)},
                         ulp(narrow, 1));
  }
  for (Range& weight : weights) {
    weight =
        maybe_rounded(narrow, widened(scaled(maybe_rounded(narrow, weight), router_.scale), 2 * kRounding));
  }
  for (size_t slot = 0; slot < ids.size() && !expert_scales_.empty(); ++slot)
    weights[slot] = widened(scaled(weights[slot], expert_scales_[ids[slot]]), kRounding);
  return weights;
}

bool RouterBounds::allows_weight(Range range, int64_t id, float weight) const {
  if (range.holds(weight)) return true;
  Range reachable = range;
  for (const Format* format : weight_formats_) {
    const double own_scale = id < std::ssize(expert_scales_) ? expert_scales_[id] : 1;
    // It may be rounded before either scale as well.
    for (const double scale : {router_.scale * own_scale, own_scale}) {
      if (scale != 0) reachable = hull(reachable, scaled(rounded(*format, scaled(range, 1 / scale)), scale));
    }
    reachable = maybe_rounded(*format, reachable);
    if (format != &kF32 && round_to(*format, weight) == weight && reachable.holds(weight)) return true;
  }
  return false;
}

}  // namespace moecheck::valid_set
