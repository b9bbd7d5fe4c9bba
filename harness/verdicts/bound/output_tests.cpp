#include "harness/verdicts/bound/output_tests.h"

#include <array>
#include <map>
#include <numeric>

#include "harness/verdicts/bound/worst_case.h"
#include "reference/core/parallel.h"
#include "reference/functions/elementary.h"

namespace moecheck {
namespace {

// The chance, for each of the three kinds of test, that it fails a legal kernel in one case.
constexpr double kFalseAlarmRate = 1e-6;
constexpr int kMostDraws = 32;
// A worst case reads the weights again, so it is worked out only for the few rows that come nearest to
// failing.
constexpr size_t kMostWorstCases = 4;
constexpr double kLeastStrainForWorstCase = 0.4;

// x such that each of so many tests may fail with chance exp(-x).
double rarity(int64_t tests) {
  return portable_log(static_cast<double>(std::max<int64_t>(tests, 1)) / kFalseAlarmRate);
}

double distance_of(double error_roots, int64_t elements) {
  return elements > 0 ? error_roots / static_cast<double>(elements) : HUGE_VAL;
}

// The slope of the error on some part of the reference, as sums that add over rows.
struct Gain {
  double error = 0;
  double error_of_zeros = 0;
  double signal = 0;
  double allowance = 0;  // for slack and lean
  std::array<double, kMostDraws> draws{};

  void operator+=(const Gain& other) {
    error += other.error;
    error_of_zeros += other.error_of_zeros;
    signal += other.signal;
    allowance += other.allowance;
    for (int d = 0; d < kMostDraws; ++d) draws[d] += other.draws[d];
  }

  // The spread is itself an estimate, so this is the tail of Student's t: (1 + t^2 / n)^(-n / 2).
  double limit(int draw_count, double x) const {
    const double squares = std::inner_product(draws.begin(), draws.end(), draws.begin(), 0.0);
    return std::sqrt(squares * (portable_exp(2 * x / draw_count) - 1)) + allowance;
  }
};

struct RowResult {
  double element_strain = 0;
  double rms = 0;  // of the errors, in deviations
  double rms_limit = 1;
  bool rejects_zeros = false;
  int64_t bounded = 0;
  double error_roots = 0;
  double code_error_roots = 0;
  double bound_squares = 0;
  double reference_squares = 0;
  std::vector<Gain> gains;  // on each contribution, and last on the whole row
};

struct Correlation {
  double excess = 1;     // of the draws' variance over that of independent errors
  double frobenius = 0;  // norms of the errors' covariance, for a trace of 1
  double largest = 0;
};

// The mean squared cosine of two independent draws is the squared Frobenius norm. The largest eigenvalue is
// at most the fourth root of the trace of the fourth power.
Correlation measure_correlation(const FloatRows& draws, int64_t elements) {
  const int64_t count = draws.rows();
  FloatRows gram(count, count);
  dot_rows(draws, draws, gram);
  FloatRows cosines(count, count);
  double trace = 0;
  double squares = 0;
  for (int64_t a = 0; a < count; ++a) {
    trace += gram[a][a];
    for (int64_t b = 0; b < count; ++b) {
      const double norms = std::sqrt(double{gram[a][a]} * gram[b][b]);
      const double cosine = a == b ? 0 : norms > 0 ? gram[a][b] / norms : 1;
      cosines[a][b] = static_cast<float>(cosine);
      squares += cosine * cosine;
    }
  }
  dot_rows(cosines, cosines, gram);
  double fourth_powers = 0;
  for (const float value : gram.padded()) fourth_powers += double{value} * value;
  const auto pairs = static_cast<double>(count * (count - 1));
  const double frobenius = std::sqrt(squares / pairs);
  return {std::max(trace / static_cast<double>(count * elements), 1.0), frobenius,
          std::min(std::sqrt(std::sqrt(fourth_powers)) / static_cast<double>(count - 1), frobenius)};
}

class RowTest {
 public:
  RowTest(const Envelope& envelope, int64_t row, std::span<const float> actual)
      : values_(envelope.rows[row]),
        contributions_(envelope.contributions[row]),
        actual_(actual),
        deviations_(values_.size()),
        draws_(envelope.rows.draw_count, envelope.rows.width) {
    for (size_t col = 0; col < values_.size(); ++col) {
      if (std::isfinite(values_[col].slack)) deviations_[col] = std::sqrt(values_[col].variance);
    }
    // Errors are measured in deviations, which keeps every later product in range.
    std::vector<double> inverses(values_.size());
    std::ranges::transform(deviations_, inverses.begin(),
                           [](double value) { return value > 0 ? 1 / value : 0; });
    for (int64_t d = 0; d < draws_.rows(); ++d) {
      const float* draw = envelope.rows.draws.data(row * draws_.rows() + d);
      float* scaled = draws_.data(d);
      for (size_t col = 0; col < inverses.size(); ++col) {
        scaled[col] = inverses[col] > 0 ? static_cast<float>(draw[col] * inverses[col]) : 0;
      }
    }
  }

  RowResult run(double element_rarity, double row_rarity, std::span<uint8_t> wrong) const {
    RowResult result;
    const int64_t random = std::ranges::count_if(deviations_, [](double value) { return value > 0; });
    const Correlation correlation = random > 0 ? measure_correlation(draws_, random) : Correlation();
    // Hoeffding's bound, and that of Hsu, Kakade and Zhang (2012) on a quadratic form.
    const double element_limit = std::sqrt(2 * element_rarity * correlation.excess);
    result.rms_limit = std::sqrt(correlation.excess * (1 + 2 * correlation.frobenius * std::sqrt(row_rarity) +
                                                       2 * correlation.largest * row_rarity));
    double squares = 0;
    for (size_t col = 0; col < values_.size(); ++col) {
      const Uncertain& expected = values_[col];
      if (!std::isfinite(expected.slack)) continue;
      const double error =
          std::isfinite(actual_[col]) ? std::fabs(actual_[col] - expected.value) : kUnbounded;
      const double tolerance = element_limit * deviations_[col] + expected.slack;
      wrong[col] = error > tolerance;
      if (error > expected.slack) {
        const double deviations = (error - expected.slack) / deviations_[col];
        result.element_strain = std::max(result.element_strain, deviations / element_limit);
        squares += deviations * deviations;
      }
      result.rejects_zeros |= std::fabs(expected.value) > tolerance;
      ++result.bounded;
      if (std::isfinite(error)) result.error_roots += std::sqrt(error);
      result.bound_squares += correlation.excess * expected.variance + expected.slack * expected.slack;
      result.reference_squares += expected.value * expected.value;
    }
    result.code_error_roots = code_error_roots();
    if (random == 0) return result;
    result.rms = std::sqrt(squares / static_cast<double>(random));
    result.gains = measure_gains();
    return result;
  }

 private:
  double code_error_roots() const {
    if (std::ranges::none_of(contributions_, [](const Contribution& part) { return part.code_error > 0; }))
      return 0;
    double roots = 0;
    for (size_t col = 0; col < values_.size(); ++col) {
      if (!std::isfinite(values_[col].slack)) continue;
      double squares = 0;
      for (const Contribution& part : contributions_) {
        const double error = double{part.code_error} * part.values[col];
        squares += error * error;
      }
      roots += std::sqrt(std::sqrt(squares));
    }
    return roots;
  }

  std::vector<Gain> measure_gains() const {
    std::vector<Gain> gains(contributions_.size() + 1);
    FloatRows probes(std::ssize(gains), draws_.cols());
    for (size_t part = 0; part < gains.size(); ++part) {
      Gain& gain = gains[part];
      double lean = 0;
      for (size_t col = 0; col < values_.size(); ++col) {
        if (deviations_[col] == 0 || !std::isfinite(actual_[col])) continue;
        const Uncertain& expected = values_[col];
        const double signal =
            part < contributions_.size() ? contributions_[part].values[col] : expected.value;
        const double weight = signal / (expected.variance + expected.slack * expected.slack);
        gain.error += weight * (actual_[col] - expected.value);
        gain.error_of_zeros -= weight * expected.value;
        gain.signal += weight * signal;
        gain.allowance += std::fabs(weight) * expected.slack;
        lean += weight * expected.lean;
        probes.data(static_cast<int64_t>(part))[col] = static_cast<float>(weight * deviations_[col]);
      }
      gain.allowance += std::fabs(lean);
    }
    FloatRows slopes(probes.rows(), draws_.rows());
    dot_rows(probes, draws_, slopes);
    for (int64_t part = 0; part < probes.rows(); ++part)
      std::ranges::copy(slopes[part], gains[part].draws.begin());
    return gains;
  }

  std::span<const Uncertain> values_;
  const std::vector<Contribution>& contributions_;
  std::span<const float> actual_;
  std::vector<double> deviations_;  // 0 where nothing is compared, or nothing is random
  FloatRows draws_;
};

// A gain test on what one expert, or all, give to one row, or to all.
struct GainTest {
  static constexpr int64_t kAll = -1;
  int64_t expert = kAll;
  int64_t row = kAll;
  Gain gain;
};

// The widest come first.
std::vector<GainTest> gain_tests(const Envelope& envelope, const std::vector<RowResult>& rows) {
  GainTest whole;
  std::map<int64_t, Gain> by_expert;
  std::vector<GainTest> single;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const std::vector<Gain>& gains = rows[row].gains;
    if (gains.empty()) continue;
    whole.gain += gains.back();
    single.push_back({GainTest::kAll, row, gains.back()});
    for (size_t part = 0; part + 1 < gains.size(); ++part) {
      const int64_t expert = envelope.contributions[row][part].expert;
      by_expert[expert] += gains[part];
      single.push_back({expert, row, gains[part]});
    }
  }
  std::vector<GainTest> tests{whole};
  for (const auto& [expert, gain] : by_expert) tests.push_back({expert, GainTest::kAll, gain});
  tests.insert(tests.end(), single.begin(), single.end());
  return tests;
}

// Gathers the rows' results. The first kind of test to fail decides which elements are called wrong.
class Summary {
 public:
  Summary(const Envelope& envelope, std::span<const int64_t> tokens, BoundResult& result)
      : envelope_(envelope), tokens_(tokens), result_(result) {}

  void add_elements(const std::vector<RowResult>& rows) {
    for (const RowResult& row : rows) {
      result_.strain = std::max(result_.strain, row.element_strain);
      result_.rejects_zeros |= row.rejects_zeros;
      result_.bounded += row.bounded;
      result_.distance += row.error_roots;
      result_.row_distances.push_back(distance_of(row.error_roots, row.bounded));
      result_.code_distances.push_back(distance_of(row.code_error_roots, row.bounded));
      result_.bound_squares += row.bound_squares;
      result_.reference_squares += row.reference_squares;
    }
    if (std::ranges::count(result_.wrong, 1) == 0) return;
    fail({std::isfinite(result_.strain) ? Test::Elements : Test::Finite}, result_.strain);
  }

  void add_rows(const std::vector<RowResult>& rows) {
    const bool decides = !result_.failure;
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const double strain = rows[row].rms / rows[row].rms_limit;
      result_.strain = std::max(result_.strain, strain);
      if (!decides || strain <= 1) continue;
      mark_row(row);
      fail({.test = Test::RowRms, .token = tokens_[row]}, strain);
    }
  }

  void add_gains(const std::vector<GainTest>& tests) {
    const bool decides = !result_.failure;
    const double x = rarity(std::ssize(tests));
    for (const GainTest& test : tests) {
      const double limit = test.gain.limit(envelope_.rows.draw_count, x);
      if (!(limit > 0)) continue;
      const double strain = std::fabs(test.gain.error) / limit;
      if (test.expert == GainTest::kAll && test.row != GainTest::kAll && strain > kLeastStrainForWorstCase)
        strained_rows_.emplace_back(-strain, &test - tests.data());
      result_.strain = std::max(result_.strain, strain);
      result_.rejects_zeros |= std::fabs(test.gain.error_of_zeros) > limit;
      if (!decides || strain <= 1) continue;
      mark(test);
      fail(failed_gain(test, limit), strain);
    }
  }

  // Where a few values of h make most of a row, eight deviations are more than all their errors together.
  void add_worst_cases(const BoundedLayer& layer, const std::vector<GainTest>& tests) {
    std::ranges::sort(strained_rows_);
    for (size_t i = 0; i < std::min(strained_rows_.size(), kMostWorstCases) && !result_.failure; ++i) {
      const GainTest& test = tests[strained_rows_[i].second];
      const double limit = worst_gain_error(layer, envelope_, test.row);
      const double strain = std::fabs(test.gain.error) / limit;
      result_.strain = std::max(result_.strain, strain);
      if (!(strain > 1)) continue;
      mark(test);
      fail(failed_gain(test, limit), strain);
    }
  }

 private:
  using Test = cause::FailedTest::Test;

  void fail(cause::FailedTest test, double strain) {
    if (result_.failure) return;
    test.verdict = Verdict::Bounded;
    result_.failure = std::move(test);
    if (std::isfinite(strain)) result_.times_bound = strain;
  }

  void mark_row(int64_t row) {
    std::ranges::fill(std::span(result_.wrong).subspan(row * envelope_.rows.width, envelope_.rows.width), 1);
  }

  void mark(const GainTest& test) {
    if (test.row != GainTest::kAll) return mark_row(test.row);
    const auto counts = [&](const Contribution& part) {
      return test.expert == GainTest::kAll || part.expert == test.expert;
    };
    for (int64_t row = 0; row < std::ssize(envelope_.contributions); ++row) {
      if (std::ranges::any_of(envelope_.contributions[row], counts)) mark_row(row);
    }
  }

  cause::FailedTest failed_gain(const GainTest& test, double limit) const {
    return {.test = Test::Gain,
            .token = test.row == GainTest::kAll ? std::nullopt : std::optional(tokens_[test.row]),
            .expert = test.expert == GainTest::kAll ? std::nullopt : std::optional(test.expert),
            .gain = 1 + test.gain.error / test.gain.signal,
            .gain_limit = limit / test.gain.signal};
  }

  const Envelope& envelope_;
  std::span<const int64_t> tokens_;
  BoundResult& result_;
  std::vector<std::pair<double, size_t>> strained_rows_;  // their gain tests, by falling strain
};

}  // namespace

BoundResult test_against(const BoundedLayer& layer, const Envelope& envelope, std::span<const float> actual,
                         std::span<const int64_t> tokens) {
  const int64_t width = envelope.rows.width;
  BoundResult result{.wrong = std::vector<uint8_t>(actual.size())};
  std::vector<RowResult> rows(envelope.contributions.size());
  const double element_rarity = rarity(2 * std::ssize(actual));
  const double row_rarity = rarity(std::ssize(rows));
  parallel_for(std::ssize(rows), [&](int64_t row) {
    rows[row] = RowTest(envelope, row, actual.subspan(row * width, width))
                    .run(element_rarity, row_rarity, std::span(result.wrong).subspan(row * width, width));
  });
  Summary summary(envelope, tokens, result);
  summary.add_elements(rows);
  summary.add_rows(rows);
  const std::vector<GainTest> gains = gain_tests(envelope, rows);
  summary.add_gains(gains);
  summary.add_worst_cases(layer, gains);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (std::ranges::count(std::span(result.wrong).subspan(row * width, width), 1) == 0)
      result.right_rows.push_back(row);
  }
  return result;
}

}  // namespace moecheck
