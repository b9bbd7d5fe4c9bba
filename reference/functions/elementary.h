// Elementary functions that give the same bits on every machine. They never call libm for an inexact result.
#pragma once

namespace moecheck {

// Correctly rounded to fp32.
float exact_exp(float x);
float exact_tanh(float x);
float exact_sigmoid(float x);
float exact_sqrt_softplus(float x);

// Within a few ulps of double.
double portable_exp(double x);
double portable_log(double x);
double portable_log1p(double x);

}  // namespace moecheck
