#include "reports/gate/slowdown.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "reports/text.h"

namespace moecheck {
namespace {

constexpr double kFalseAlarmRate = 0.001;  // of all the points together
constexpr double kConfidence = 0.95;       // of a ratio's interval
constexpr int64_t kFewestSamples = 3;
constexpr int64_t kMostBlocks = 10;
constexpr int64_t kFewestBlocksToTrim = 8;
// So far past the threshold, "not significant" says that the samples are poor, not that all is well.
constexpr double kTooLargeToDismiss = 0.10;
constexpr double kMedianRounding = 0.005;

std::vector<double> in_order(std::span<const double> samples) {
  std::vector<double> sorted(samples.begin(), samples.end());
  std::ranges::sort(sorted);
  return sorted;
}

// Of the logarithm of a median.
struct Uncertainty {
  double variance = 0;
  double degrees_of_freedom = 0;
};

// Neighbouring samples are alike, since clocks and heat drift, so the spread is that of blocks of them. It is
// winsorized as in Yuen's test: one disturbed block must not hide a slowdown.
Uncertainty sampling_uncertainty(std::span<const double> samples) {
  const int64_t count = std::ssize(samples);
  const int64_t blocks = std::min(count, kMostBlocks);
  std::vector<double> logs;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = block * count / blocks;
    logs.push_back(std::log(mid_median(samples.subspan(first, (block + 1) * count / blocks - first))));
  }
  std::ranges::sort(logs);
  auto kept = static_cast<double>(blocks);
  if (blocks >= kFewestBlocksToTrim) {
    logs.front() = logs[1];
    logs.back() = logs[blocks - 2];
    kept -= 2;
  }
  const double mean = std::reduce(logs.begin(), logs.end()) / static_cast<double>(blocks);
  double squares = 0;
  for (const double value : logs) squares += (value - mean) * (value - mean);
  // The median of one or two samples is their mean, which varies less than the median of many does.
  const double median_cost = count < 3 * blocks ? std::numbers::pi / 2 : 1;
  return {median_cost * squares / (kept * (kept - 1)), kept - 1};
}

// P(T > t) for Student's T, by the finite series for 2 * `pairs` degrees of freedom.
double student_tail(double t, int pairs) {
  const double cosine_squared = 2 * pairs / (2 * pairs + t * t);
  double term = 1;
  double sum = 0;
  for (int k = 1; k <= pairs; ++k) {
    sum += term;
    term *= cosine_squared * (2 * k - 1) / (2 * k);
  }
  return (1 - std::sqrt(1 - cosine_squared) * sum) / 2;
}

double student_quantile(double tail, double degrees_of_freedom) {
  constexpr double kAsGoodAsNormal = 400;
  const int pairs = static_cast<int>(std::clamp(degrees_of_freedom, 2.0, kAsGoodAsNormal) / 2);
  double low = 1;
  double high = 1e6;
  while (high > low * 1.0001) {
    const double middle = std::sqrt(low * high);
    (student_tail(middle, pairs) > tail ? low : high) = middle;
  }
  return high;
}

// The factor by which the geometric mean of the pairs' ratios may be off, with a chance of `tail` on each
// side. It is Welch's test on the logarithms. The points of one run share a process, so the noise between
// processes does not average out as that of the samples does.
double uncertainty_factor(std::span<const TimePair> pairs, double tail, double process_noise) {
  const auto count = static_cast<double>(pairs.size());
  double variance = 2 * process_noise * process_noise;
  double doubt = 0;  // the denominator of Satterthwaite's degrees of freedom
  for (const TimePair& pair : pairs) {
    for (const Measurement* measurement : {pair.before, pair.after}) {
      const Uncertainty part = sampling_uncertainty(measurement->samples_us);
      const double weighted = part.variance / (count * count);
      variance += weighted;
      doubt += weighted * weighted / part.degrees_of_freedom;
    }
  }
  return std::exp(std::sqrt(variance) *
                  student_quantile(tail, doubt > 0 ? variance * variance / doubt : HUGE_VAL));
}

// One-sided, with Bonferroni's correction.
double least_significant_ratio(const Measurement& before, const Measurement& after, int64_t points,
                               double process_noise) {
  const TimePair pair{&before, &after};
  return uncertainty_factor({&pair, 1}, kFalseAlarmRate / static_cast<double>(std::max<int64_t>(points, 1)),
                            process_noise);
}

std::string refusal_of(const Measurement& before, const Measurement& after) {
  switch (difference_in_method(before, after)) {
    case MethodDifference::Timer:
      return "the two were timed by different timers";
    case MethodDifference::Cache:
      return after.cold_cache ? "the cache was warm, and is now cold" : "the cache was cold, and is now warm";
    case MethodDifference::Graph:
      return after.graph ? "launches were timed, and now a graph is"
                         : "a graph was timed, and now launches are";
    case MethodDifference::None:
      break;
  }
  if (const std::string flaw = unfit_to_compare(before); !flaw.empty()) return "the baseline " + flaw;
  if (const std::string flaw = unfit_to_compare(after); !flaw.empty()) return "the run " + flaw;
  return "";
}

}  // namespace

double mid_median(std::span<const double> samples) {
  const std::vector<double> sorted = in_order(samples);
  const double half = static_cast<double>(sorted.size()) / 2;
  double lower = sorted.front();
  double lower_rank = 0;
  for (auto tie = sorted.begin(); tie != sorted.end();) {
    const auto next = std::find_if(tie + 1, sorted.end(), [&](double value) { return value != *tie; });
    const double rank = static_cast<double>((tie - sorted.begin()) + (next - sorted.begin())) / 2;
    if (rank >= half) return std::lerp(lower, *tie, (half - lower_rank) / (rank - lower_rank));
    lower = *tie;
    lower_rank = rank;
    tie = next;
  }
  return lower;
}

MethodDifference difference_in_method(const Measurement& before, const Measurement& after) {
  if (before.timer != after.timer) return MethodDifference::Timer;
  if (before.cold_cache != after.cold_cache) return MethodDifference::Cache;
  return before.graph != after.graph ? MethodDifference::Graph : MethodDifference::None;
}

TimeRatio time_ratio(std::span<const TimePair> pairs, int64_t intervals, double process_noise) {
  double log_sum = 0;
  for (const TimePair& pair : pairs)
    log_sum += std::log(mid_median(pair.after->samples_us) / mid_median(pair.before->samples_us));
  const double ratio = std::exp(log_sum / static_cast<double>(pairs.size()));
  const double factor =
      uncertainty_factor(pairs, (1 - kConfidence) / 2 / static_cast<double>(intervals), process_noise);
  return {ratio, ratio / factor, ratio * factor};
}

std::string unfit_to_compare(const Measurement& measurement) {
  if (measurement.throttled) return "was throttled";
  const int64_t count = std::ssize(measurement.samples_us);
  if (count < kFewestSamples)
    return fmt::format("has {}, and a test needs {}", counted(count, "sample"), kFewestSamples);
  if (!std::ranges::all_of(measurement.samples_us, [](double us) { return us > 0 && std::isfinite(us); }))
    return "has a sample that is no time above zero";
  // Counted, not sorted: a dashboard asks this of every time in a year.
  const auto not_above = [&](double us) { return us * (1 - kMedianRounding) <= measurement.median_us; };
  const auto not_below = [&](double us) { return us * (1 + kMedianRounding) >= measurement.median_us; };
  const bool is_median = 2 * std::ranges::count_if(measurement.samples_us, not_above) >= count &&
                         2 * std::ranges::count_if(measurement.samples_us, not_below) >= count;
  return is_median ? "" : "has a median that is not that of its samples";
}

TimeChange compare_times(const Measurement& before, const Measurement& after, int64_t points,
                         const SlowdownRule& rule) {
  using enum TimeChange::Kind;
  TimeChange change{.refusal = refusal_of(before, after)};
  if (!change.refusal.empty()) return change;
  change = {Same, mid_median(before.samples_us), mid_median(after.samples_us)};
  const double ratio = change.after_us / change.before_us;
  if (std::max(ratio, 1 / ratio) <= 1 + rule.threshold) return change;

  const double significant = least_significant_ratio(before, after, points, rule.process_noise);
  if (ratio < 1) {
    change.kind = 1 / ratio > significant ? Faster : Same;
  } else if (ratio > significant) {
    change.kind = Slower;
  } else if (ratio <= 1 + rule.threshold + kTooLargeToDismiss) {
    change.kind = Unsure;
  } else {
    change.kind = Refused;
    change.refusal = fmt::format("it is {:.0f}% slower, but its samples are too few or too scattered to tell",
                                 100 * (ratio - 1));
  }
  return change;
}

double least_slowdown(const Measurement& before, const Measurement& after, int64_t points,
                      const SlowdownRule& rule) {
  return std::max(rule.threshold, least_significant_ratio(before, after, points, rule.process_noise) - 1);
}

}  // namespace moecheck
