// The standard normal distribution function, (1 + erf(x / sqrt(2))) / 2, accurate in the far tail too.
#pragma once

#include "reference/functions/double_double.h"

namespace moecheck {

double normal_cdf(double x);
DoubleDouble normal_cdf(DoubleDouble x);

}  // namespace moecheck
