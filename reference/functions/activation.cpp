#include "reference/functions/activation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/functions/expression.h"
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

// The variables stand in the order of a formula's arguments.
constexpr std::string_view kVariables = "g,a,alpha,u,up,beta";
constexpr size_t kUpWithBeta = 3;
constexpr size_t kBareUp = 4;

struct NamedFormula {
  std::string_view name;
  std::string_view text;
};
constexpr auto kNamedSilus = std::to_array<NamedFormula>(
    {{"divide", "g/(1+exp(-a))"}, {"sigmoid", "g*(1/(1+exp(-a)))"}, {"tanh", "g*(0.5*tanh(0.5*a)+0.5)"}});

ActivationKind family_of(ActivationKind kind) {
  return kind == ActivationKind::SiluStep ? ActivationKind::Silu : kind;
}

// Without `u`, the up factor is 1. With g = 1, a formula of SiLU gives the sigmoid of a.
void evaluate_function(const Activation& activation, const ActivationArithmetic& arithmetic,
                       std::span<const float> g, std::span<const float> u, std::span<const float> up,
                       std::span<float> f) {
  const Expression* formula = arithmetic.math.formula(activation.kind);
  const bool silu = family_of(activation.kind) == ActivationKind::Silu;
  const bool in_steps = silu && arithmetic.round_steps;
  const float alpha = silu ? silu_alpha(activation) : activation.alpha;
  if (formula == nullptr && !in_steps) {
    if (silu) return exact_silu(g, alpha, f);
    const auto exact = [&](auto value) { return gate_function(activation, value); };
    for (size_t i = 0; i < g.size(); ++i) f[i] = formulas::correctly_rounded(g[i], exact);
    return;
  }
  std::array<Chunk, 5> storage;
  const auto chunk = [&](size_t index) { return std::span(storage[index]).first(g.size()); };
  const std::span<float> a = chunk(0);
  const std::span<float> alphas = chunk(1);
  const std::span<float> ones = chunk(2);
  for (size_t i = 0; i < g.size(); ++i) a[i] = alpha * g[i];
  std::ranges::fill(alphas, alpha);
  std::ranges::fill(ones, 1.0F);
  const std::span<float> bare = chunk(3);
  const std::span<float> betas = chunk(4);
  const bool adds_beta = !u.empty() && activation.kind != ActivationKind::Situ;
  std::ranges::fill(betas, adds_beta ? activation.beta : 0);
  for (size_t i = 0; i < u.size(); ++i) bare[i] = adds_beta ? clamped(up[i], limit_of(activation)) : u[i];
  if (!in_steps)
    return formula->evaluate({g, a, alphas, u.empty() ? ones : u, u.empty() ? ones : bare, betas}, f);
  round_all(*arithmetic.dtype, a);
  if (formula != nullptr) {
    formula->evaluate({ones, a, alphas, ones, ones, betas}, f);
  } else {
    std::ranges::transform(a, f.begin(), exact_sigmoid);
  }
  round_all(*arithmetic.dtype, f);
  for (size_t i = 0; i < g.size(); ++i) f[i] = g[i] * f[i];
}

void evaluate_up(const Activation& activation, const ActivationArithmetic& arithmetic,
                 std::span<const float> up, std::span<float> u) {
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
}

// `up` is empty without a gate.
void activate_chunk(const Activation& activation, const ActivationArithmetic& arithmetic,
                    std::span<const float> gate, std::span<const float> up, std::span<float> h) {
  std::array<Chunk, 2> storage;
  const std::span<float> g = std::span(storage[0]).first(gate.size());
  const std::span<float> u = std::span(storage[1]).first(up.size());
  const float limit = gate_limit(activation);
  for (size_t i = 0; i < g.size(); ++i) g[i] = capped(gate[i], limit);
  evaluate_up(activation, arithmetic, up, u);
  const bool caps = activation.kind == ActivationKind::SiluStep;
  // A step between f(g) and the product needs f(g) alone, which the formula gives at u = 1.
  const bool forms_f = caps || arithmetic.round_function || arithmetic.round_steps;
  if (arithmetic.math.gives_h(activation.kind) && !forms_f)
    return evaluate_function(activation, arithmetic, g, u, up, h);
  evaluate_function(activation, arithmetic, g, {}, {}, h);
  if (caps) {
    for (float& value : h) value = capped(value, limit_of(activation));
  }
  if (arithmetic.round_function) round_all(*arithmetic.dtype, h);
  for (size_t i = 0; i < u.size(); ++i) h[i] *= u[i];
}

float finite_parameter(const Params& params, std::string_view key, double fallback) {
  const double value = params.real(key, fallback);
  if (!(std::fabs(value) <= std::numeric_limits<float>::max()))
    refuse("{} must be a finite number, not {}", key, value);
  return static_cast<float>(value);
}

}  // namespace

ActivationMath ActivationMath::with(ActivationKind kind, std::string_view text) const {
  for (const NamedFormula& named : kNamedSilus) {
    if (family_of(kind) == ActivationKind::Silu && same_name(named.name, text)) text = named.text;
  }
  const bool correct = same_name(text, "correct");
  if (!correct && text.size() > 1 && text.find_first_of("(*") == std::string_view::npos)
    refuse_unknown("act_math", text, {"correct", "divide", "sigmoid", "tanh", "a formula"});
  ActivationMath result = *this;
  result.formulas_.at(static_cast<size_t>(family_of(kind))) =
      correct ? nullptr : &Expression::parse(text, kVariables);
  return result;
}

std::string ActivationMath::text(ActivationKind kind) const {
  if (formula(kind) == nullptr) return "correct";
  const std::string& text = formula(kind)->text();
  for (const NamedFormula& named : kNamedSilus) {
    if (family_of(kind) == ActivationKind::Silu && named.text == text) return std::string(named.name);
  }
  return text;
}

const Expression* ActivationMath::formula(ActivationKind kind) const {
  return formulas_.at(static_cast<size_t>(family_of(kind)));
}

bool ActivationMath::gives_h(ActivationKind kind) const {
  return formula(kind) != nullptr && (formula(kind)->uses(kUpWithBeta) || formula(kind)->uses(kBareUp));
}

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
    activate_chunk(activation, arithmetic, z.subspan(begin, count),
                   activation.gated ? z.subspan(h.size() + begin, count) : std::span<const float>(),
                   h.subspan(begin, count));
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
