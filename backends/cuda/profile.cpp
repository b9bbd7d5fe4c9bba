#include "profile.h"

#include "schedule.h"

namespace cuda_backend {
namespace {

const char* unit_name(const Gpu& gpu, const Scheme& scheme, bool wgmma) {
  if (scheme.weights == WeightCode::Int8) return "int8";
  if (scheme.weights == WeightCode::E4m3 && wgmma) return "sm90_wgmma_fp8";
  return gpu.properties().major == 8 ? "sm80" : "sm90";
}

const char* scaling_name(const Scheme& scheme) {
  if (is_widened(scheme.weights)) return "dequantize";
  if (scheme.block_columns != 0) return "block_product";
  return scheme.outer_scales.empty() ? "none" : "tensor";
}

}  // namespace

void put_profile(const Gpu& gpu, const Call& call, const moecheck_reply* reply) {
  const bool wgmma = uses_wgmma(gpu, call);
  moecheck_put_int(reply, "format", 1);
  moecheck_put_text(reply, "name", wgmma ? "cuda-wgmma" : "cuda-mma-sync");
  moecheck_put_text(reply, "round", "gemm1,act_fn,act,weighted,out");
  moecheck_put_text(reply, "epilogue", "w");
  moecheck_put_text(reply, "combine", "f32");
  moecheck_put_text(reply, "act_math", "correct");
  if (call.has("shared_gate")) moecheck_put_text(reply, "shared_gate", "exact");
  if (call.op() == "route" || call.op() == "activation") return;

  const Scheme scheme = read_scheme(call);
  moecheck_put_text(reply, "unit", unit_name(gpu, scheme, wgmma));
  moecheck_put_int(reply, "interval", scheme.weights == WeightCode::E4m3 ? step_columns(scheme.weights) : 0);
  moecheck_put_text(reply, "scaling", scaling_name(scheme));
  if (call.op() == "gemm") return;

  moecheck_put_text(reply, "x_quant", variant_name(choose_quantizer(scheme, call, "x_scale")));
  if (call.op() == "quantize") return;
  moecheck_put_text(reply, "act_quant", variant_name(choose_quantizer(scheme, call, "act_scale")));
}

}  // namespace cuda_backend
