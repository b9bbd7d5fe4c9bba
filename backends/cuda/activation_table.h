// An activation's value at each of the 65,536 inputs. docs/ops.md has the formulas.
#pragma once

#include <compare>
#include <limits>
#include <vector>

#include "kernels/types.h"

namespace cuda_backend {

enum class ActivationKind : uint8_t { Silu, Gelu, GeluTanh, Relu, Relu2, Identity, SiluStep, Situ };

struct ActivationFormula {
  ActivationKind kind = ActivationKind::Silu;
  Dtype dtype = Dtype::Bf16;
  float alpha = 1;
  float beta = 0;
  float limit = std::numeric_limits<float>::infinity();

  auto operator<=>(const ActivationFormula&) const = default;
};

// f(g), rounded to fp32 and then to the dtype.
std::vector<uint16_t> gate_table(const ActivationFormula& formula);

// The second factor, in fp32. Empty where the kernels compute it themselves.
std::vector<float> up_table(const ActivationFormula& formula);

}  // namespace cuda_backend
