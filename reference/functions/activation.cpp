#include "reference/functions/activation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/functions/formulas.h"
#include "reference/functions/normal_cdf.h"

namespace moecheck {
namespace {

constexpr size_t kChunk = 512;
using Chunk = std::array<float, kChunk>;

constexpr DoubleDouble kSqrtTwoOverPi{0x1.9884533d43651p-1, -0x1.cbc0d30ebfd15p-55};
constexpr DoubleDouble kGeluCubic{0x1.6e4e26d4801f7p-5, 0x1.441355475a31ap-59};  // 0.044715

// Clamps keep NaN, as torch.clamp does.
template <typename T>
T capped(T value, T limit) {
  return value > limit ? limit : value;
}

template <typename T>
T clamped(T value, T limit) {
  return capped(value < -limit ? -limit : value, limit);
}

float limit_of(const Activation& activation) {
  return activation.limit.value_or(std::numeric_limits<float>::infinity());
}

float gate_limit(const Activation& activation) {
  return activation.kind == ActivationKind::SiluStep ? std::numeric_limits<float>::infinity()
                                                     : limit_of(activation);
}

// silu_step is plain SiLU under its cap.
float silu_alpha(const Activation& activation) {
  return activation.kind == ActivationKind::Silu ? activation.alpha : 1.0F;
}

// bound * tanh(x / bound)
template <typename Number>
Number soft_clamp(Number x, double bound) {
  const Number ratio = x / bound;
  // The rounding of the quotient would hide the cubic term, which can decide a tie.
  if (std::fabs(formulas::leading(ratio)) < 0x1p-30) return x * (1 - ratio * ratio / 3);
  return formulas::tanh(ratio) * bound;
}

// f(g) without any limit.
template <typename Number>
Number gate_function(const Activation& activation, Number g) {
  switch (activation.kind) {
    case ActivationKind::Silu:
    case ActivationKind::SiluStep:
      return g * formulas::sigmoid(g * silu_alpha(activation));
    case ActivationKind::Gelu:
      return g * normal_cdf(g);
    case ActivationKind::GeluTanh: {
      const Number cubic = g + formulas::constant<Number>(kGeluCubic) * (g * g * g);
      return g * formulas::sigmoid(formulas::constant<Number>(kSqrtTwoOverPi) * cubic * 2);
    }
    case ActivationKind::Relu:
      return formulas::leading(g) <= 0 ? Number(0) : g;
    case ActivationKind::Relu2:
      return formulas::leading(g) <= 0 ? Number(0) : g * g;
    case ActivationKind::Situ:
      return soft_clamp(g, activation.alpha) * formulas::sigmoid(g);
    case ActivationKind::Identity:
      break;
  }
  return g;
}

// sigmoid(a) in fp32 steps.
void evaluate_sigmoid(ActivationMath math, std::span<const float> a, std::span<float> results) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (math == ActivationMath::Correct) {
      results[i] = exact_sigmoid(a[i]);
    } else if (math == ActivationMath::Tanh) {
      results[i] = 0.5F * exact_tanh(0.5F * a[i]) + 0.5F;
    } else {
      results[i] = 1 / (1 + exact_exp(-a[i]));
    }
  }
}

void evaluate_silu(float alpha, const ActivationArithmetic& arithmetic, std::span<const float> g,
                   std::span<float> f) {
  const size_t count = g.size();
  if (!arithmetic.round_steps && arithmetic.math == ActivationMath::Correct) return exact_silu(g, alpha, f);
  Chunk storage;
  const std::span<float> a = std::span(storage).first(count);
  if (!arithmetic.round_steps && arithmetic.math != ActivationMath::Tanh) {
    for (size_t i = 0; i < count; ++i) a[i] = -(alpha * g[i]);
    exact_exp(a, f);
    const bool divide = arithmetic.math == ActivationMath::Divide;
    for (size_t i = 0; i < count; ++i) f[i] = divide ? g[i] / (1 + f[i]) : g[i] * (1 / (1 + f[i]));
    return;
  }
  for (size_t i = 0; i < count; ++i) a[i] = alpha * g[i];
  if (arithmetic.round_steps) round_all(*arithmetic.dtype, a);
  evaluate_sigmoid(arithmetic.math, a, f);
  if (arithmetic.round_steps) round_all(*arithmetic.dtype, f);
  for (size_t i = 0; i < count; ++i) f[i] = g[i] * f[i];
}

void evaluate_gate(const Activation& activation, const ActivationArithmetic& arithmetic,
                   std::span<const float> gate, std::span<float> f) {
  Chunk storage;
  const std::span<float> g = std::span(storage).first(gate.size());
  const float limit = gate_limit(activation);
  for (size_t i = 0; i < g.size(); ++i) g[i] = capped(gate[i], limit);
  if (activation.kind == ActivationKind::Silu || activation.kind == ActivationKind::SiluStep) {
    evaluate_silu(silu_alpha(activation), arithmetic, g, f);
  } else {
    const auto formula = [&](auto value) { return gate_function(activation, value); };
    for (size_t i = 0; i < g.size(); ++i) f[i] = formulas::correctly_rounded(g[i], formula);
  }
  if (activation.kind == ActivationKind::SiluStep) {
    for (float& value : f) value = capped(value, limit_of(activation));
  }
  if (arithmetic.round_function) round_all(*arithmetic.dtype, f);
}

void multiply_by_up(const Activation& activation, const ActivationArithmetic& arithmetic,
                    std::span<const float> up, std::span<float> h) {
  Chunk storage;
  const std::span<float> u = std::span(storage).first(up.size());
  const float limit = limit_of(activation);
  const float beta = activation.beta;
  for (size_t i = 0; i < u.size(); ++i) u[i] = clamped(up[i], limit);
  if (activation.kind == ActivationKind::Situ) {
    for (float& value : u)
      value = formulas::correctly_rounded(value, [beta](auto x) { return soft_clamp(x, beta); });
  } else if (beta != 0) {  // kernels without a beta add nothing, so -0 stays
    for (float& value : u) value += beta;
  }
  if (arithmetic.round_steps) round_all(*arithmetic.dtype, u);
  for (size_t i = 0; i < u.size(); ++i) h[i] *= u[i];
}

float finite_parameter(const Params& params, std::string_view key, double fallback) {
  const double value = params.real(key, fallback);
  if (!(std::fabs(value) <= std::numeric_limits<float>::max()))
    refuse("{} must be a finite number, not {}", key, value);
  return static_cast<float>(value);
}

}  // namespace

Activation activation_from_params(const Params& params) {
  Activation activation{kActivationNames.parse(params.text("activation", "silu")),
                        params.flag("gated", true)};
  const bool situ = activation.kind == ActivationKind::Situ;
  activation.alpha = finite_parameter(params, "alpha", 1);
  activation.beta = finite_parameter(params, "beta", situ ? 1 : 0);
  if (situ && (activation.alpha == 0 || (activation.gated && activation.beta == 0))) {
    refuse("situ divides by alpha and beta, so neither may be 0; usual values are 4 and 25");
  }
  if (params.has("limit")) {
    activation.limit = finite_parameter(params, "limit", 0);
    if (*activation.limit <= 0)
      refuse("limit must be above 0, not {}; leave it out for no limit", *activation.limit);
  }
  return activation;
}

Params to_params(const Activation& activation) {
  Params params{{"activation", kActivationNames.name(activation.kind)},
                {"gated", activation.gated},
                {"alpha", double{activation.alpha}},
                {"beta", double{activation.beta}}};
  if (activation.limit) params.set("limit", double{*activation.limit});
  return params;
}

void activate(const Activation& activation, const ActivationArithmetic& arithmetic, std::span<const float> z,
              std::span<float> h) {
  if (z.size() != h.size() * (activation.gated ? 2 : 1)) throw std::logic_error("activate: z does not fit h");
  for (size_t begin = 0; begin < h.size(); begin += kChunk) {
    const size_t count = std::min(kChunk, h.size() - begin);
    evaluate_gate(activation, arithmetic, z.subspan(begin, count), h.subspan(begin, count));
    if (activation.gated)
      multiply_by_up(activation, arithmetic, z.subspan(h.size() + begin, count), h.subspan(begin, count));
  }
}

double gate_factor(const Activation& activation, double g) {
  const double f = gate_function(activation, capped<double>(g, gate_limit(activation)));
  return activation.kind == ActivationKind::SiluStep ? capped<double>(f, limit_of(activation)) : f;
}

double up_factor(const Activation& activation, double u) {
  if (!activation.gated) return 1;
  u = clamped<double>(u, limit_of(activation));
  return activation.kind == ActivationKind::Situ ? soft_clamp(u, activation.beta) : u + activation.beta;
}

}  // namespace moecheck
