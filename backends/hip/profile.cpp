#include "profile.h"

#include "scheme.h"

namespace hip_backend {
namespace {

// Null for gfx950's own, of which no model exists.
const char* unit_of(const Scheme& scheme, Target target) {
  if (scheme.weights == Element::Int8) return "int8";
  if (target == Target::Gfx950) return kHasMatrixCores ? nullptr : "f32_fma";
  return scheme.weight_operand(target) == Element::E4m3Fnuz ? "cdna3_fp8" : "cdna3";
}

const char* scaling_of(const Scheme& scheme, Target target) {
  if (scheme.weight_scales == WeightScales::Outer) return "tensor";
  if (scheme.weight_scales == WeightScales::Block) return "block_product";
  return scheme.weight_scales == WeightScales::Micro && !scheme.is_native(target) ? "dequantize" : "none";
}

const char* variant_of(Quantizer quantizer) {
  switch (quantizer) {
    case Quantizer::Fp8Static:
      return "static_full_range";
    case Quantizer::Fp8Tensor:
      return "vllm_native_tensor";
    case Quantizer::Fp8Row:
      return "aiter_ref_token";
    case Quantizer::Fp8Group:
      return "aiter_group";
    case Quantizer::Int8Row:
      return "int8_token_rne";
    case Quantizer::Micro:
      return "rceil";
    case Quantizer::None:
      break;
  }
  return "default";
}

}  // namespace

void put_profile(const Call& call, Target target, const moecheck_reply* reply) {
  const auto put = [reply](const char* key, const char* value) { moecheck_put_text(reply, key, value); };
  moecheck_put_int(reply, "format", 1);
  put("name", target == Target::Gfx942 ? "hip-cdna3" : kHasMatrixCores ? "hip-cdna4" : "hip-lanewise-fma");
  put("round", "gemm1,act_fn,act,weighted,out");
  put("act_math", "correct");
  put("epilogue", "w");
  put("combine", "f32");
  if (call.has("shared_gate")) put("shared_gate", "exact");

  const bool layer = call.op() == "moe_layer";
  if (!layer && call.op() != "gemm" && call.op() != "quantize") return;
  const Scheme scheme = read_scheme(call);
  if (const char* unit = unit_of(scheme, target)) {
    put("unit", unit);
    put("scaling", scaling_of(scheme, target));
  }
  if (call.op() != "gemm") put("x_quant", variant_of(scheme.quantizer_for(call, "x_scale")));
  if (layer) put("act_quant", variant_of(scheme.quantizer_for(call, "act_scale")));
}

}  // namespace hip_backend
