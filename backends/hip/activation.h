// An activation, and its values at all 65,536 inputs. docs/ops.md has the formulas.
#pragma once

#include <compare>
#include <vector>

#include "call.h"

namespace hip_backend {

struct ActivationFormula {
  enum class Kind : uint8_t { Silu, SiluStep, Gelu, GeluTanh, Relu, Relu2, Identity, Situ };

  ActivationFormula(const Call& call, Element type);
  auto operator<=>(const ActivationFormula&) const = default;

  // f(g), rounded to fp32 and then to the dtype.
  std::vector<uint16_t> gate_table() const;
  // The second factor in fp32, if it is more than a clamp and an addition; else empty.
  std::vector<float> up_table() const;

  Kind kind;
  Element dtype;
  bool gated;
  float alpha;
  float beta;
  float limit;
};

}  // namespace hip_backend
