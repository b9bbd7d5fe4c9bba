// Elementary functions that give the same bits on every machine. They never call libm for an inexact result.
#pragma once

#include <span>

namespace moecheck {

// Correctly rounded to fp32.
float exact_exp(float x);
float exact_tanh(float x);
float exact_sigmoid(float x);
float exact_sqrt_softplus(float x);
float exact_silu(float x, float alpha = 1);  // x * sigmoid(alpha * x)

// Computes the same function for many values, at vector speed. `results` must not overlap `x`.
void exact_exp(std::span<const float> x, std::span<float> results);
void exact_silu(std::span<const float> x, float alpha, std::span<float> results);

// Within a few ulps of double.
double portable_exp(double x);
double portable_expm1(double x);
double portable_log(double x);
double portable_log1p(double x);

}  // namespace moecheck
