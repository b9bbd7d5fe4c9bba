#include "profile.h"

#include "schedule.h"

namespace cuda_backend {
namespace {

const char* unit_name(const Gpu& gpu, WeightCode code, bool wgmma) {
  if (code == WeightCode::Int8) return "int8";
  if (code == WeightCode::E4m3 && wgmma) return "sm90_wgmma_fp8";
  return gpu.properties().major == 8 ? "sm80" : "sm90";
}

const char* scaling_name(const WeightFormat& weights) {
  if (is_widened(weights.code)) return "dequantize";
  if (weights.block_scales != ScaleCode::None) return "block_product";
  return weights.outer_scales.empty() ? "none" : "tensor";
}

void put_gemm(const Gpu& gpu, const WeightFormat& weights, bool wgmma, const std::string& prefix,
              const moecheck_reply* reply) {
  const auto put = [&](const char* key, const char* value) {
    moecheck_put_text(reply, (prefix + key).c_str(), value);
  };
  put("unit", unit_name(gpu, weights.code, wgmma));
  moecheck_put_int(reply, (prefix + "interval").c_str(),
                   weights.code == WeightCode::E4m3 ? step_columns(weights.code) : 0);
  put("scaling", scaling_name(weights));
  if (is_widened(weights.code) && weights.block_scales == ScaleCode::F32) put("scale_dtype", "layer");
}

const char* quantizer_name(const Scheme& scheme, const Call& call, const char* static_scale) {
  return variant_name(choose_quantizer(scheme, call, static_scale).quantizer);
}

// What only some layers have.
void put_parts(const Gpu& gpu, const Call& call, bool wgmma, const moecheck_reply* reply) {
  if (call.has_param("shared_scheme") || call.has_param("shared_group_size")) {
    const Scheme shared = read_shared_scheme(call);
    put_gemm(gpu, shared.weights, wgmma, "shared.", reply);
    moecheck_put_text(reply, "shared.x_quant", quantizer_name(shared, call, "x_scale"));
    moecheck_put_text(reply, "shared.act_quant", quantizer_name(shared, call, "act_scale"));
  }
  if (call.has("latent_up")) moecheck_put_text(reply, "latent.unit", unit_name(gpu, WeightCode::Wide, wgmma));
  if (call.has("latent_norm")) moecheck_put_text(reply, "latent_norm", "divide");
  if (call.integer("zero_experts", 0) > 0) moecheck_put_text(reply, "zero_experts", "last");
}

}  // namespace

void put_profile(const Gpu& gpu, const Call& call, const moecheck_reply* reply) {
  const bool wgmma = uses_wgmma(gpu, call);
  const std::string_view op = call.op();
  moecheck_put_int(reply, "format", 1);
  moecheck_put_text(reply, "name", wgmma ? "cuda-wgmma" : "cuda-mma-sync");
  if (op == "combine") {
    moecheck_put_text(reply, "round", "out");
    moecheck_put_text(reply, "combine", "f32_fma");
    return;
  }
  // The projection of latent experts is stored before a shared expert is added to it.
  moecheck_put_text(
      reply, "round",
      call.has("latent_up") ? "gemm1,act_fn,act,weighted,routed,out" : "gemm1,act_fn,act,weighted,out");
  moecheck_put_text(reply, "epilogue", "w");
  moecheck_put_text(reply, "combine", "f32");
  moecheck_put_text(reply, "act_math", "correct");
  if (call.has_param("routed_scale")) moecheck_put_text(reply, "routed_scale", "sum");
  if (call.has("shared_gate")) moecheck_put_text(reply, "shared_gate", "exact");
  if (op == "route" || op == "activation" || op == "align") return;

  const Scheme scheme = read_scheme(call);
  const auto put_quantizer = [&](const char* field, const char* static_scale) {
    moecheck_put_text(reply, field, quantizer_name(scheme, call, static_scale));
  };
  const bool runs_experts = op == "moe_layer" || op == "experts";
  if (runs_experts || op == "gemm") put_gemm(gpu, scheme.weights, wgmma, "", reply);
  if (op == "moe_layer") put_parts(gpu, call, wgmma, reply);
  if (runs_experts || op == "quantize") put_quantizer("x_quant", "x_scale");
  if (runs_experts || op == "activation_quantize") put_quantizer("act_quant", "act_scale");
}

bool is_batch_invariant(const Call& call) {
  const auto is_dynamic = [&](const Scheme& scheme, const char* static_scale) {
    return scheme.activations.quantizer == Quantizer::Fp8Tensor && !call.has(static_scale);
  };
  const auto has_dynamic = [&](const Scheme& scheme) {
    return is_dynamic(scheme, "x_scale") || is_dynamic(scheme, "act_scale");
  };
  const std::string_view op = call.op();
  if (op == "quantize") return !is_dynamic(read_scheme(call), "x_scale");
  if (op == "activation_quantize") return !is_dynamic(read_scheme(call), "act_scale");
  if (op != "moe_layer" && op != "experts") return op != "align";
  return !has_dynamic(read_scheme(call)) &&
         !(call.has("shared_w13") && has_dynamic(read_shared_scheme(call)));
}

}  // namespace cuda_backend
