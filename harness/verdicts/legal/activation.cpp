#include "harness/verdicts/legal/activation.h"

#include <map>
#include <mutex>
#include <tuple>

#include "harness/verdicts/interval.h"

namespace moecheck {
namespace {

// Every bf16 of ordinary size and a value between each two, with a few of each binade beyond.
std::vector<float> gates_to_try() {
  std::vector<float> gates;
  for (int binade = -60; binade < 30; ++binade) {
    const int steps = binade >= -8 && binade < 7 ? 128 : 4;
    for (int step = 0; step < steps; ++step) {
      for (const float offset : {0.0F, 0.3719F}) {
        const float gate =
            std::ldexp(1 + (static_cast<float>(step) + offset) / static_cast<float>(steps), binade);
        gates.insert(gates.end(), {gate, -gate});
      }
    }
  }
  return gates;
}

float measure_formula(const Activation& function, const ActivationArithmetic& arithmetic) {
  const std::vector<float> gates = gates_to_try();
  std::vector<float> h(gates.size());
  double worst = 0;
  for (const float up : {1.0F, -0.3F, 0x1.3p-20F, 0x1.9p20F}) {
    std::vector<float> z = gates;
    z.resize(2 * gates.size(), up);
    activate(function, arithmetic, z, h);
    const double factor = up_factor(function, up);
    const double size =
        std::max(std::fabs(factor), function.kind == ActivationKind::Situ ? 0.0 : std::fabs(function.beta));
    for (size_t i = 0; i < gates.size(); ++i) {
      const double exact = gate_factor(function, gates[i]);
      const double excess = std::fabs(h[i] - exact * factor) / size - kFewUlps * std::fabs(exact);
      worst = std::max(worst, std::isnan(excess) ? kUnbounded : excess / std::fabs(gates[i]));
    }
    if (!arithmetic.math.gives_h(function.kind)) break;
  }
  return static_cast<float>(worst);
}

}  // namespace

float formula_error(const Activation& activation, const ActivationArithmetic& arithmetic) {
  const Expression* formula = arithmetic.math.formula(activation.kind);
  if (formula == nullptr) return 0;
  const bool lacks_beta = activation.kind == ActivationKind::Situ && activation.beta == 0;
  const Activation function{
      .kind = activation.kind, .alpha = activation.alpha, .beta = lacks_beta ? 1 : activation.beta};
  static std::mutex mutex;
  static std::map<std::tuple<const Expression*, ActivationKind, float, float, bool>, float> known;
  const std::scoped_lock lock(mutex);
  const auto [entry, fresh] = known.try_emplace(
      {formula, activation.kind, activation.alpha, activation.beta, arithmetic.round_steps});
  if (fresh)
    entry->second = measure_formula(function, {arithmetic.math, &kF32, false, arithmetic.round_steps});
  return entry->second;
}

}  // namespace moecheck
