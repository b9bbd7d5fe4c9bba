// Values are held in doubles, in which every product and aligned sum below is exact.
#include "reference/gemm/unit_models.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "reference/gemm/declared_unit.h"
#include "reference/gemm/exact_sum.h"

namespace moecheck {
namespace {

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// The stored exponent: subnormals are not normalized.
int exponent_in(const Format& format, double value) {
  const auto field = static_cast<int>(std::bit_cast<uint64_t>(std::fabs(value)) >> 52);
  return std::max(field - 1023, format.min_exponent());
}

// To a multiple of 2^quantum.
double cut_toward_zero(double value, int quantum) {
  return static_cast<double>(static_cast<int64_t>(value * power_of_two(-quantum))) * power_of_two(quantum);
}
double cut_down(double value, int quantum) {
  return std::floor(value * power_of_two(-quantum)) * power_of_two(quantum);
}
double cut(UnitRounding rounding, double value, int quantum) {
  if (rounding == UnitRounding::Truncate) return cut_toward_zero(value, quantum);
  if (rounding == UnitRounding::Down) return cut_down(value, quantum);
  // Adding 0 turns -0 into +0, as truncation does.
  return std::nearbyint(value * power_of_two(-quantum)) * power_of_two(quantum) + 0.0;
}

struct Term {
  double value;
  int exponent;
};

// The terms of one fused sum. Zeros take no part in it.
class Terms {
 public:
  void add(Term term) {
    if (term.value == 0) return;
    if (!std::isfinite(term.value)) {
      special_ += term.value;
      return;
    }
    values_[count_++] = term.value;
    exponent_ = std::max(exponent_, term.exponent);
  }

  int exponent() const { return exponent_; }
  double special() const { return special_; }  // the infinity or NaN that the terms force, or 0

  double sum_cut_to(int quantum, UnitRounding rounding = UnitRounding::Truncate) const {
    double sum = 0;
    for (int i = 0; i < count_; ++i) sum += cut(rounding, values_[i], quantum);
    return sum;
  }

 private:
  std::array<double, kLongestStep + 1> values_;
  int count_ = 0;
  int exponent_ = -900;
  double special_ = 0;
};

// The positions [begin, end) of a chain.
struct Step {
  const MatrixUnit& unit;
  const ChainOperand& a;
  const ChainOperand& b;
  size_t begin;
  size_t end;

  double product(size_t k) const { return static_cast<double>(a.values[k]) * b.values[k]; }

  Term term(size_t k, const Format& a_format, const Format& b_format) const {
    return {product(k), exponent_in(a_format, a.values[k]) + exponent_in(b_format, b.values[k])};
  }

  Term scaled(Term term, size_t k) const {
    for (const ChainOperand* side : {&a, &b}) {
      if (side->scale_format == nullptr) continue;
      const double scale = std::fabs(side->scales[k]);  // the unit ignores the sign of an e4m3 scale
      term = {term.value * scale, term.exponent + exponent_in(*side->scale_format, scale)};
    }
    return term;
  }
};

float truncated_sum(const MatrixUnit& unit, Terms& terms, float c) {
  terms.add({c, exponent_in(kF32, c)});
  if (terms.special() != 0) return static_cast<float>(terms.special());
  const int exponent = std::max(terms.exponent(), unit.exponent_floor);
  const double sum = terms.sum_cut_to(exponent - unit.aligned_bits, unit.term_rounding);
  // Past the range of fp32 this conversion gives an infinity, as the hardware does.
  return static_cast<float>(cut(unit.result_rounding, sum, exponent_in(kF32, sum) - unit.result_bits));
}

float truncated_step(const Step& step, float c) {
  Terms terms;
  for (size_t k = step.begin; k < step.end; ++k) {
    terms.add(step.scaled(step.term(k, *step.a.format, *step.b.format), k));
  }
  return truncated_sum(step.unit, terms, c);
}

// Two fp16 steps, over the positions that are 0 or 1, then 2 or 3, modulo 4.
float widened_step(const Step& step, float c) {
  for (const size_t half : {0, 1}) {
    Terms terms;
    for (size_t k = step.begin; k < step.end; ++k) {
      if (k % 4 / 2 == half) terms.add(step.term(k, kFp16, kFp16));
    }
    c = truncated_sum(step.unit, terms, c);
  }
  return c;
}

float grouped_step(const Step& step, float c) {
  Terms terms;
  for (size_t first = step.begin; first < step.end; first += step.unit.scale_group) {
    double sum = 0;
    for (size_t k = first; k < std::min(first + step.unit.scale_group, step.end); ++k) sum += step.product(k);
    terms.add(step.scaled({sum, 0}, first));
  }
  return truncated_sum(step.unit, terms, c);
}

float flush_input(const Format& format, float value) {
  return std::fabs(value) < power_of_two(format.min_exponent()) ? 0.0F : value;
}
float flush_result(float value) {
  return std::fabs(value) < std::numeric_limits<float>::min() ? std::copysign(0.0F, value) : value;
}

float pairwise_sum(const Step& step, size_t first, size_t count) {
  if (count > 1) {
    return flush_result(pairwise_sum(step, first, count / 2) +
                        pairwise_sum(step, first + count / 2, count / 2));
  }
  if (first >= step.end) return 0;
  const double a = flush_input(*step.a.format, step.a.values[first]);
  const double b = flush_input(*step.b.format, step.b.values[first]);
  return flush_result(static_cast<float>(a * b + 0.0));
}

float pairwise_step(const Step& step, float c) {
  return flush_result(flush_input(kF32, c) + pairwise_sum(step, step.begin, step.unit.step));
}

float round_down_step(const Step& step, float c) {
  const bool even_odd = step.unit.algorithm == UnitAlgorithm::RoundDownEvenOdd;
  const int bits = step.unit.aligned_bits;
  std::array<Terms, 2> parts;
  for (size_t k = step.begin; k < step.end; ++k) {
    Term term = step.term(k, *step.a.format, *step.b.format);
    // A product past the range of fp32 is an infinity like any other.
    if (std::fabs(term.value) >= 0x1p128) term.value *= std::numeric_limits<double>::infinity();
    parts[even_odd ? k % 2 : 0].add(term);
  }
  const double special = parts[0].special() + parts[1].special() + (std::isfinite(c) ? 0 : c);
  if (special != 0) return static_cast<float>(special);

  const int product_exponent = std::max(parts[0].exponent(), parts[1].exponent());
  double sum = 0;
  for (const Terms& part : parts)
    sum += cut_down(part.sum_cut_to(part.exponent() - bits), product_exponent - bits);
  const int c_exponent = exponent_in(kF32, c);
  const int exponent = std::max(product_exponent, c_exponent);
  const bool c_is_lost = even_odd && c_exponent < exponent - bits - 1;
  const double total = cut_down(sum, exponent - 32) + (c_is_lost ? 0 : cut_down(c, exponent - bits));
  // The total is normalized, and cut once more, before it is rounded to nearest even.
  return static_cast<float>(cut_down(total, exponent_in(kF32, total) - 31));
}

float exact_step(const Step& step, float c) {
  ExactSum sum;
  sum.add(c);
  for (size_t k = step.begin; k < step.end; ++k) sum.add(step.product(k));
  return sum.rounded();
}

float run_step(const Step& step, float c) {
  switch (step.unit.algorithm) {
    case UnitAlgorithm::Exact:
      return exact_step(step, c);
    case UnitAlgorithm::Fma:
      return std::fma(step.a.values[step.begin], step.b.values[step.begin], c);
    case UnitAlgorithm::MulAdd:
      return c + step.a.values[step.begin] * step.b.values[step.begin];
    case UnitAlgorithm::Truncated:
      return truncated_step(step, c);
    case UnitAlgorithm::WidenedChained:
      return widened_step(step, c);
    case UnitAlgorithm::WidenedLateAdd:
      return widened_step(step, 0) + c;
    case UnitAlgorithm::Grouped:
      return grouped_step(step, c);
    case UnitAlgorithm::Pairwise:
      return pairwise_step(step, c);
    case UnitAlgorithm::RoundDown:
    case UnitAlgorithm::RoundDownEvenOdd:
      return round_down_step(step, c);
    case UnitAlgorithm::Wrapping:
    case UnitAlgorithm::Saturating:
      break;
  }
  throw std::logic_error("an integer unit has no floating-point chain");
}

}  // namespace

float run_chain(const MatrixUnit& unit, const ChainOperand& a, const ChainOperand& b, float c) {
  const size_t length = a.values.size();
  const size_t step = unit.algorithm == UnitAlgorithm::Exact ? length : unit.step;
  for (size_t k = 0; k < length; k += step) c = run_step({unit, a, b, k, std::min(k + step, length)}, c);
  return std::isnan(c) ? kCanonicalNan : c;
}

int32_t run_integer_chain(const MatrixUnit& unit, const ChainOperand& a, const ChainOperand& b, int32_t c) {
  using Limits = std::numeric_limits<int32_t>;
  const size_t length = a.values.size();
  for (size_t first = 0; first < length; first += unit.step) {
    int64_t sum = c;
    for (size_t k = first; k < std::min(first + unit.step, length); ++k) {
      sum += static_cast<int64_t>(a.values[k] * b.values[k]);
    }
    if (unit.algorithm == UnitAlgorithm::Saturating)
      sum = std::clamp<int64_t>(sum, Limits::min(), Limits::max());
    c = static_cast<int32_t>(sum);
  }
  return c;
}

}  // namespace moecheck
