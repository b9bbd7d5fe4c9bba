#include <cmath>

#include "backends/faulty/faults/rescale.h"
#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

void round_scales_up(const Call& /*call*/, Half /*half*/, Matrix& weight) {
  std::vector<float> scales = to_floats(weight.block_scale);
  for (float& scale : scales) {
    int exponent = 0;
    if (std::frexp(scale, &exponent) > 0.5F) scale = std::ldexp(1.0F, exponent);
  }
  weight.block_scale = f32_tensor(weight.block_scale.shape(), scales);
}

// The scale m·2^-9 is taken for (1 + m/8)·2^-7.
Matrix misread_subnormal_scales(const Call& /*call*/, const Operand& operand) {
  return quantize_rescaled(operand, [](const GroupQuantizer& quantizer, const Group& group) {
    GroupScale scale = quantizer.scale_for(group.amax);
    if (scale.stored > 0 && scale.stored < 0x1p-6F)
      scale.operand *= scale.stored / ((1 + scale.stored * 64) * 0x1p-7F);
    return scale;
  });
}

bool has_split_scales(const Call& call) {
  if (!call.is_layer() || !call.scheme.weights.takes_static_scale()) return false;
  const char* name = call.scheme.weights.global_scale ? "w13_scale2" : "w13_scale";
  return call.problem.experts->types().at(name).shape == Shape{2};
}

void use_gate_scale(const Call& /*call*/, const ExpertRoutes& /*routes*/, Expert& expert) {
  std::vector<float>& scales = expert.w13.row_scale;
  if (!scales.empty()) scales.assign(scales.size(), float{scales.front()});
}

}  // namespace

std::vector<Fault> quantization_faults() {
  return {
      // https://github.com/ROCm/aiter/pull/3992
      {.name = "e2m1-ties-away",
       .description = "the FP4 encoder rounds ties away from zero",
       .applies = [](const Call& c) { return c.quantizes() && c.scheme.activations.element == &kE2m1; },
       .configure = [](Call& c) { set_quantizer_fields(c, "round=away"); }},
      // https://github.com/vllm-project/vllm/pull/43557
      {.name = "e8m0-floor-after-divide",
       .description = "the MXFP4 scale is amax/6 rounded down, so the largest values saturate",
       .applies = [](const Call& c) { return c.quantizes() && c.scheme.name == "mxfp4"; },
       .configure = [](Call& c) { set_quantizer_fields(c, "pow2=down"); },
       .culprit = Culprit::H},
      // https://github.com/huggingface/transformers/issues/47030
      {.name = "pow2-scale-no-requant",
       .description = "weight scales are rounded up to powers of two, and the codes are kept",
       .applies = [](const Call& c) { return c.multiplies() && c.scheme.name == "fp8_block"; },
       .read_weight = round_scales_up,
       .culprit = Culprit::W2Scales},
      // https://github.com/flashinfer-ai/flashinfer/pull/2238
      {.name = "zero-block-nan",
       .description = "the intermediate's scale has no floor, so a block of zeros becomes 0/0",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.name == "fp8_block"; },
       .configure = [](Call& c) { c.profile.act_quant = "fp8_group128/zero_scale=infinite"; }},
      // https://github.com/flashinfer-ai/flashinfer/pull/3932
      {.name = "e4m3-subnormal-scale",
       .description = "the NVFP4 quantizer decodes a subnormal block scale as a normal one",
       .applies = [](const Call& c) { return c.quantizes() && c.scheme.name == "nvfp4"; },
       .quantize = misread_subnormal_scales},
      // https://github.com/sgl-project/sglang/pull/27588
      {.name = "gate-scale-for-up",
       .description = "the gate's per-expert scale is used for the up half too",
       .applies = has_split_scales,
       .load = use_gate_scale,
       .culprit = Culprit::W13Scales},
  };
}

}  // namespace moecheck::faulty
