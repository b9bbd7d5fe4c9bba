#include "activation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "wide_loops.h"

namespace cpu_backend {
namespace {

// To about 1e-15, and without a branch or a call, so that a loop over it is vectorized. It is never 0.
[[gnu::always_inline]] inline double exponential(double x) {
  constexpr double kRounder = 0x1.8p52;
  constexpr double kLn2High = 0x1.62e42feep-1;
  constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  constexpr std::array kTaylor{1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
                               1.0 / 5040,     1.0 / 720,     1.0 / 120,    1.0 / 24,
                               1.0 / 6,        0.5,           1.0,          1.0};
  x = std::min(std::max(x, -700.0), 700.0);
  const double shifted = x * std::numbers::log2e + kRounder;
  const double whole = shifted - kRounder;
  const double rest = (x - whole * kLn2High) - whole * kLn2Low;
  double sum = 1.0 / 479001600;
  for (const double coefficient : kTaylor) sum = sum * rest + coefficient;
  return sum * std::bit_cast<double>((std::bit_cast<uint64_t>(shifted) + 1023) << 52);
}

// This works in double, where neither exp's range nor the rounding of its argument costs an fp32 bit.
[[gnu::always_inline]] inline float times_sigmoid(double factor, double argument) {
  const double divisor = 1 + exponential(-argument);
  return static_cast<float>(factor / (argument < -700 ? std::numeric_limits<double>::infinity() : divisor));
}

WIDE_LOOPS void swiglu(std::span<const float> gate, std::span<const float> up, float alpha, float beta,
                       float limit, std::span<float> h) {
  for (size_t i = 0; i < h.size(); ++i) {
    const double g = std::min(gate[i], limit);
    h[i] = times_sigmoid(g, alpha * g) * (std::min(std::max(up[i], -limit), limit) + beta);
  }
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

Activation Activation::for_shared_expert(const Call& call) const {
  Activation own = *this;
  own.limit_ = static_cast<float>(moecheck_real(&call, "shared_limit", limit_));
  if (own.limit_ == 0) own.limit_ = std::numeric_limits<float>::infinity();
  return own;
}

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

void Activation::apply(std::span<const float> gate, std::span<const float> up, std::span<float> h) const {
  if (gated_ && kind_ == Kind::Silu) return swiglu(gate, up, alpha_, beta_, limit_, h);
  for (size_t i = 0; i < h.size(); ++i) h[i] = (*this)(gate[i], up[i]);
}

}  // namespace cpu_backend
