#include "reference/functions/normal_cdf.h"

#include <array>
#include <cmath>
#include <vector>

#include "reference/functions/formulas.h"

namespace moecheck {
namespace {

constexpr DoubleDouble kInverseSqrtTwoPi{0x1.9884533d43651p-2, -0x1.cbc0d30ebfd15p-56};
constexpr double kSeriesEnd = 3;

template <typename Number>
Number density(Number x) {
  return formulas::constant<Number>(kInverseSqrtTwoPi) * portable_exp(x * x * -0.5);
}

// (cdf(x) - 1/2) / density(x) = x + x^3/3 + x^5/(3*5) + ...
DoubleDouble central_series(DoubleDouble x) {
  DoubleDouble sum = 1;
  for (int n = 121; n >= 3; n -= 2) sum = 1 + sum * x * x / n;
  return sum * x;
}

// Mills' ratio, cdf(-x) / density(x), by Laplace's continued fraction. It needs fewer terms as x grows.
template <typename Number>
Number mills_fraction(Number x, int terms) {
  Number denominator = x;
  for (int n = terms; n >= 1; --n) denominator = x + n / denominator;
  return 1 / denominator;
}

DoubleDouble mills_ratio(DoubleDouble x) {
  return x.hi < kSeriesEnd ? 0.5 / density(x) - central_series(x) : mills_fraction(x, 200);
}

constexpr int kNodesPerUnit = 8;
constexpr int kTableEnd = 16;
using Taylor = std::array<double, 11>;

// Mills' ratio R has R' = x R - 1, which gives its Taylor series at each node from its value there.
std::vector<Taylor> make_mills_table() {
  std::vector<Taylor> table(kTableEnd * kNodesPerUnit + 1);
  for (size_t node = 0; node < table.size(); ++node) {
    const double x = static_cast<double>(node) / kNodesPerUnit;
    DoubleDouble previous = -1;
    DoubleDouble current = mills_ratio(x);
    for (size_t n = 0; n < table[node].size(); ++n) {
      table[node][n] = current.hi;
      const DoubleDouble next = (current * x + previous) / static_cast<double>(n + 1);
      previous = current;
      current = next;
    }
  }
  return table;
}

double mills_ratio(double x) {
  if (!(x < kTableEnd)) return mills_fraction(x, 12);
  static const std::vector<Taylor> table = make_mills_table();
  const int node = (static_cast<int>(x * 2 * kNodesPerUnit) + 1) / 2;
  const double offset = x - static_cast<double>(node) / kNodesPerUnit;
  double sum = 0;
  for (size_t n = table[node].size(); n-- > 0;) sum = sum * offset + table[node][n];
  return sum;
}

}  // namespace

double normal_cdf(double x) {
  const double tail = density(x) * mills_ratio(std::fabs(x));
  return x < 0 ? tail : 1 - tail;
}

DoubleDouble normal_cdf(DoubleDouble x) {
  if (std::fabs(x.hi) < kSeriesEnd) return 0.5 + density(x) * central_series(x);
  const DoubleDouble tail = density(x) * mills_ratio(x.hi < 0 ? -x : x);
  return x.hi < 0 ? tail : 1 - tail;
}

}  // namespace moecheck
