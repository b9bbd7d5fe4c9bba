#include "activation.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace hip_backend {
namespace {

using Kind = ActivationFormula::Kind;
constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// In long double, whose error is too small to show in fp32.
long double evaluate(Kind kind, long double alpha, long double g) {
  const auto times_sigmoid = [](long double value, long double argument) {
    return value / (1 + std::exp(-argument));
  };
  if (kind == Kind::Silu) return times_sigmoid(g, alpha * g);
  if (kind == Kind::SiluStep) return times_sigmoid(g, g);
  if (kind == Kind::Situ) return times_sigmoid(alpha * std::tanh(g / alpha), g);
  if (kind == Kind::Gelu) return g / 2 * std::erfc(-g * std::sqrt(0.5L));
  if (kind == Kind::GeluTanh) {
    // (1 + tanh(t)) / 2 is sigmoid(2t), which does not cancel.
    return times_sigmoid(
        g, 2 * std::sqrt(2 * std::numbers::inv_pi_v<long double>) * g * (1 + 0.044715L * g * g));
  }
  if (kind == Kind::Identity) return g;
  return g <= 0 ? 0 : kind == Kind::Relu2 ? g * g : g;
}

}  // namespace

ActivationFormula::ActivationFormula(const Call& call, Element type)
    : kind(call.option<Kind>("activation", {{"silu", Kind::Silu},
                                            {"silu_step", Kind::SiluStep},
                                            {"gelu", Kind::Gelu},
                                            {"gelu_tanh", Kind::GeluTanh},
                                            {"relu", Kind::Relu},
                                            {"relu2", Kind::Relu2},
                                            {"identity", Kind::Identity},
                                            {"situ", Kind::Situ}})),
      dtype(type),
      gated(call.flag("gated", true)),
      alpha(call.real("alpha", 1)),
      beta(call.real("beta", kind == Kind::Situ ? 1 : 0)),
      limit(call.real("limit", kNoLimit)) {}

std::vector<uint16_t> ActivationFormula::gate_table() const {
  const float before = kind == Kind::SiluStep ? kNoLimit : limit;
  const float after = kind == Kind::SiluStep ? limit : kNoLimit;
  std::vector<uint16_t> table(Activation::kTableSize);
  for (uint32_t code = 0; code < table.size(); ++code) {
    const auto f = static_cast<float>(evaluate(kind, alpha, clamped(widen(dtype, code), -kNoLimit, before)));
    table[code] = narrow(dtype, clamped(f, -kNoLimit, after));
  }
  return table;
}

std::vector<float> ActivationFormula::up_table() const {
  if (kind != Kind::Situ || !gated) return {};
  std::vector<float> table(Activation::kTableSize);
  for (uint32_t code = 0; code < table.size(); ++code) {
    const long double u = clamped(widen(dtype, code), -limit, limit);
    table[code] = static_cast<float>(beta * std::tanh(u / beta));
  }
  return table;
}

}  // namespace hip_backend
