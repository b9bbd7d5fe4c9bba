#pragma once

#include <array>
#include <optional>
#include <span>

#include "reference/core/names.h"
#include "reference/core/params.h"
#include "reference/formats/format.h"

namespace moecheck {

class Expression;

enum class ActivationKind : uint8_t { Silu, Gelu, GeluTanh, Relu, Relu2, Identity, SiluStep, Situ };
inline constexpr EnumNames<ActivationKind, 8> kActivationNames{
    "activation", {"silu", "gelu", "gelu_tanh", "relu", "relu2", "identity", "silu_step", "situ"}};

// What is computed; docs/ops.md has the formulas.
struct Activation {
  ActivationKind kind = ActivationKind::Silu;
  bool gated = true;
  float alpha = 1;
  float beta = 0;
  std::optional<float> limit;

  bool operator==(const Activation&) const = default;
};

// The parameters "activation", "gated", "alpha", "beta" and "limit".
Activation activation_from_params(const Params& params);
Params to_params(const Activation& activation);

// How f(g) is evaluated in fp32: for each kind of activation by a formula, or else correctly rounded.
class ActivationMath {
 public:
  // `text` is a name or a formula; docs/profiles.md has the names and the variables.
  ActivationMath with(ActivationKind kind, std::string_view text) const;
  std::string text(ActivationKind kind) const;
  // Returns null where f(g) is correctly rounded.
  const Expression* formula(ActivationKind kind) const;
  // Whether the formula multiplies by u itself, and so gives h.
  bool gives_h(ActivationKind kind) const;

  bool operator==(const ActivationMath&) const = default;

 private:
  std::array<const Expression*, kActivationNames.names.size()> formulas_{};
};

struct ActivationArithmetic {
  ActivationMath math;
  const Format* dtype = &kBf16;
  bool round_function = false;  // "act_fn": f(g) is rounded to dtype
  bool round_steps = false;     // "act_steps": so are alpha * g, its sigmoid, and u + beta
};

// One row: z holds g then u when gated, and h gets fp32 values. On the calling thread.
void activate(const Activation& activation, const ActivationArithmetic& arithmetic, std::span<const float> z,
              std::span<float> h);

// The two factors of h, clamps included, to about double precision, for error bounds. The same bits on every
// machine.
double gate_factor(const Activation& activation, double g);
double up_factor(const Activation& activation, double u);

}  // namespace moecheck
