// Numbers of about 104 bits, as the unevaluated sum of two doubles. Slow: for deciding hard roundings.
#pragma once

namespace moecheck {

struct DoubleDouble {
  constexpr DoubleDouble(double high = 0, double low = 0) : hi(high), lo(low) {}
  double hi;
  double lo;
};

DoubleDouble operator+(DoubleDouble a, DoubleDouble b);
DoubleDouble operator-(DoubleDouble a);
DoubleDouble operator-(DoubleDouble a, DoubleDouble b);
DoubleDouble operator*(DoubleDouble a, DoubleDouble b);
DoubleDouble operator/(DoubleDouble a, DoubleDouble b);

// Arguments of the exponentials are clamped to +-600, far outside what fp32 can tell apart.
DoubleDouble portable_exp(DoubleDouble x);
DoubleDouble portable_expm1(DoubleDouble x);
DoubleDouble portable_log1p(DoubleDouble x);  // for x in [0, 1]
DoubleDouble portable_sqrt(DoubleDouble x);

// One rounding, to nearest even.
float round_to_float(DoubleDouble x);

}  // namespace moecheck
