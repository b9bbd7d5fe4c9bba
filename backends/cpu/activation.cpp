#include "activation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace cpu_backend {
namespace {

// In double, where neither exp's range nor the rounding of its argument costs an fp32 bit.
float times_sigmoid(double factor, double argument) {
  if (argument > 40) return static_cast<float>(factor);  // the divisor would round to 1
  return static_cast<float>(factor / (1 + std::exp(-argument)));
}

}  // namespace

Activation::Activation(const Call& call)
    : kind_(static_cast<Kind>(
          choice(call, "activation",
                 {"silu", "gelu", "gelu_tanh", "relu", "relu2", "identity", "silu_step", "situ"}))),
      gated_(moecheck_int(&call, "gated", 1) != 0),
      alpha_(static_cast<float>(moecheck_real(&call, "alpha", 1))),
      beta_(static_cast<float>(moecheck_real(&call, "beta", kind_ == Kind::Situ ? 1 : 0))),
      limit_(static_cast<float>(moecheck_real(&call, "limit", std::numeric_limits<double>::infinity()))) {}

float Activation::function(float gate) const {
  const double g = kind_ == Kind::SiluStep ? gate : std::min(gate, limit_);
  switch (kind_) {
    case Kind::Silu:
      return times_sigmoid(g, alpha_ * g);
    case Kind::Gelu:
      return static_cast<float>(g / 2 * std::erfc(-g / std::numbers::sqrt2));
    case Kind::GeluTanh:  // (1 + tanh a) / 2 is sigmoid(2a), which does not cancel
      return times_sigmoid(g, std::sqrt(8 / std::numbers::pi) * (g + 0.044715 * g * g * g));
    case Kind::Relu:
      return static_cast<float>(std::max(g, 0.0));
    case Kind::Relu2:
      return static_cast<float>(std::max(g, 0.0) * std::max(g, 0.0));
    case Kind::SiluStep:
      return std::min(times_sigmoid(g, g), limit_);
    case Kind::Situ:
      return times_sigmoid(alpha_ * std::tanh(g / alpha_), g);
    case Kind::Identity:
      break;
  }
  return static_cast<float>(g);
}

float Activation::operator()(float gate, float up) const {
  if (!gated_) return function(gate);
  const float u = std::clamp(up, -limit_, limit_);
  return function(gate) * (kind_ == Kind::Situ ? beta_ * std::tanh(u / beta_) : u + beta_);
}

}  // namespace cpu_backend
