#include "reference/functions/double_double.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace moecheck {
namespace {

constexpr DoubleDouble kLn2{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};

// Knuth's and Dekker's error-free sum and product.
DoubleDouble two_sum(double a, double b) {
  const double sum = a + b;
  const double b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

DoubleDouble split_in_halves(double a) {
  const double spread = a * (0x1p27 + 1);
  const double high = spread - (spread - a);
  return {high, a - high};
}

DoubleDouble two_product(double a, double b) {
  const double product = a * b;
  const DoubleDouble x = split_in_halves(a);
  const DoubleDouble y = split_in_halves(b);
  return {product, ((x.hi * y.hi - product) + x.hi * y.lo + x.lo * y.hi) + x.lo * y.lo};
}

// The series holds for |x| <= ln(2) / 2.
DoubleDouble expm1_series(DoubleDouble x) {
  DoubleDouble sum = 1;
  for (int n = 24; n >= 2; --n) sum = 1 + sum * x / n;
  return sum * x;
}

}  // namespace

DoubleDouble operator+(DoubleDouble a, DoubleDouble b) {
  const DoubleDouble high = two_sum(a.hi, b.hi);
  const DoubleDouble low = two_sum(a.lo, b.lo);
  const DoubleDouble partial = two_sum(high.hi, high.lo + low.hi);
  return two_sum(partial.hi, partial.lo + low.lo);
}

DoubleDouble operator-(DoubleDouble a) { return {-a.hi, -a.lo}; }
DoubleDouble operator-(DoubleDouble a, DoubleDouble b) { return a + -b; }

DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
  const DoubleDouble product = two_product(a.hi, b.hi);
  return two_sum(product.hi, product.lo + (a.hi * b.lo + a.lo * b.hi));
}

DoubleDouble operator/(DoubleDouble a, DoubleDouble b) {
  const double first = a.hi / b.hi;
  const DoubleDouble remainder = a - b * first;
  const double second = remainder.hi / b.hi;
  return two_sum(first, second) + (remainder - b * second).hi / b.hi;
}

DoubleDouble portable_exp(DoubleDouble x) {
  constexpr double kLargest = 600;
  if (std::fabs(x.hi) > kLargest) x = std::copysign(kLargest, x.hi);
  const double twos = std::round(x.hi / kLn2.hi);
  const DoubleDouble reduced = x - two_product(kLn2.hi, twos) - two_product(kLn2.lo, twos);
  return (1 + expm1_series(reduced)) * std::ldexp(1.0, static_cast<int>(twos));
}

DoubleDouble portable_expm1(DoubleDouble x) {
  return std::fabs(x.hi) < kLn2.hi / 2 ? expm1_series(x) : portable_exp(x) - 1;
}

DoubleDouble portable_log1p(DoubleDouble x) {
  const DoubleDouble s = x / (2 + x);  // log(1 + x) = 2 atanh(s)
  DoubleDouble sum = 0;
  for (int n = 71; n >= 1; n -= 2) sum = DoubleDouble(1) / n + sum * s * s;
  return 2 * s * sum;
}

DoubleDouble portable_sqrt(DoubleDouble x) {
  const double root = std::sqrt(x.hi);
  return root == 0 ? DoubleDouble(0) : root + (x - two_product(root, root)) / (2 * root);
}

float round_to_float(DoubleDouble x) {
  // Rounding to odd in double first keeps the second rounding from seeing a false tie.
  if (x.lo != 0 && std::bit_cast<uint64_t>(x.hi) % 2 == 0) {
    x.hi = std::nextafter(x.hi, std::copysign(std::numeric_limits<double>::infinity(), x.lo));
  }
  return static_cast<float>(x.hi);
}

}  // namespace moecheck
