#include <algorithm>
#include <cmath>
#include <functional>

#include "harness/diagnose/pattern.h"

namespace moecheck {
namespace {

// A fit explains an error when it leaves less than this share of its square.
constexpr double kMostUnexplained = 0.1;
constexpr int64_t kFewestValuesFitted = 8;

bool every_wrong(const WrongElements& wrong, const std::function<bool(float expected, float actual)>& holds) {
  return std::ranges::all_of(wrong.rows(), [&](const WrongRow& row) {
    for (int64_t col = 0; col < wrong.width(); ++col) {
      if (wrong.flags(row.index)[col] != 0 &&
          !holds(wrong.expected(row.index)[col], wrong.actual(row.index)[col]))
        return false;
    }
    return true;
  });
}

struct Products {
  int64_t count = 0;  // of expected values that are not zero
  double expected = 0;
  double mixed = 0;
  double actual = 0;

  void add(std::span<const float> left, std::span<const float> right, int64_t first, int64_t last) {
    for (int64_t i = first; i <= last; ++i) {
      if (!std::isfinite(left[i]) || !std::isfinite(right[i])) continue;
      count += left[i] != 0 ? 1 : 0;
      expected += double{left[i]} * left[i];
      mixed += double{left[i]} * right[i];
      actual += double{right[i]} * right[i];
    }
  }
  double error(double gain) const { return actual - 2 * gain * mixed + gain * gain * expected; }
};

// Over the wrong rows and the span of the wrong columns: a bound flags only the largest of the scaled values.
std::optional<ErrorPattern> uniform_gain(const WrongElements& wrong, ErrorSize& size) {
  Products sums;
  for (const WrongRow& row : wrong.rows())
    sums.add(wrong.expected(row.index), wrong.actual(row.index), *wrong.columns().begin(),
             *wrong.columns().rbegin());
  if (sums.count < kFewestValuesFitted) return std::nullopt;
  const double gain = sums.mixed / sums.expected;
  if (!(sums.error(gain) < kMostUnexplained * std::min(sums.error(1), sums.actual))) return std::nullopt;
  size.gain = std::abs(gain);
  return ErrorPattern{gain < 0 ? PatternKind::NegativeGain : PatternKind::UniformGain};
}

std::optional<ErrorPattern> misplaced_row(const WrongElements& wrong) {
  const WrongRow& first = wrong.rows().front();
  const auto error_against = [&](int64_t row) {
    Products sums;
    sums.add(wrong.expected(row), wrong.actual(first.index), 0, wrong.width() - 1);
    return sums.count < kFewestValuesFitted ? std::nan("") : sums.error(1);
  };
  const double own = error_against(first.index);
  for (int64_t row = 0; row < wrong.height(); ++row) {
    if (wrong.token_of(row) != first.token && error_against(row) < kMostUnexplained * kMostUnexplained * own)
      return ErrorPattern{PatternKind::MisplacedRow, {first.token, wrong.token_of(row)}};
  }
  return std::nullopt;
}

}  // namespace

std::optional<ErrorPattern> value_pattern(const WrongElements& wrong, ErrorSize& size) {
  const Mismatch& mismatch = wrong.mismatch();
  if (mismatch.stage == "topk_ids") return std::nullopt;
  if (every_wrong(wrong, [](float expected, float actual) { return expected == 0 && actual == 0; }))
    return ErrorPattern{PatternKind::SignsOfZeros};
  if (std::ranges::all_of(mismatch.actual.values<float>(), [](float value) { return value == 0; }))
    return ErrorPattern{mismatch.stage == "out" ? PatternKind::OutAllZeros : PatternKind::StageAllZeros};
  if (every_wrong(wrong, [](float, float actual) { return actual == 0; }))
    return ErrorPattern{PatternKind::Zeros};
  if (every_wrong(wrong, [](float, float actual) { return std::isnan(actual); }))
    return ErrorPattern{PatternKind::Nans};
  if (every_wrong(wrong, [](float, float actual) { return !std::isfinite(actual); }))
    return ErrorPattern{PatternKind::NotFinite};
  if (every_wrong(wrong, [&](float expected, float actual) {
        return std::abs(int64_t{encode(*mismatch.format, expected)} - encode(*mismatch.format, actual)) == 1;
      })) {
    const bool lower = every_wrong(
        wrong, [](float expected, float actual) { return std::abs(actual) < std::abs(expected); });
    return ErrorPattern{lower && wrong.count() >= kFewestValuesFitted ? PatternKind::Truncated
                                                                      : PatternKind::OneStep};
  }
  const std::optional<ErrorPattern> gain = uniform_gain(wrong, size);
  return gain ? gain : misplaced_row(wrong);
}

}  // namespace moecheck
