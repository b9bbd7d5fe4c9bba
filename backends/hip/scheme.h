// The schemes that the backend takes, and the instruction that each target runs them on.
#pragma once

#include "call.h"
#include "kernels/lane_maps.h"
#include "kernels/rows.h"

namespace hip_backend {

// Outer scales multiply a finished sum: one for each row, for each half, or for all.
enum class WeightScales : uint8_t { None, Outer, Block, Micro };

struct Scheme {
  Element dtype;
  Element weights;
  Element tokens;
  WeightScales weight_scales;
  Quantizer quantizer;

  // Otherwise both sides are widened to the dtype.
  bool is_native(Target target) const;
  Element weight_operand(Target target) const { return is_native(target) ? weights : dtype; }
  Element token_operand(Target target) const { return is_native(target) ? tokens : dtype; }

  // For an input whose static scale, if it has one, is the tensor `scale`.
  Quantizer quantizer_for(const Call& call, const std::string& scale) const {
    return quantizer == Quantizer::Fp8Tensor && call.has(scale) ? Quantizer::Fp8Static : quantizer;
  }
};

Scheme read_scheme(const Call& call);
// That of a separate shared expert.
Scheme read_shared_scheme(const Call& call);

}  // namespace hip_backend
