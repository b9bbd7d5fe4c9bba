#include "reference/layer/named_profiles.h"

#include <algorithm>
#include <charconv>

#include "reference/core/error.h"
#include "reference/formats/scheme.h"

namespace moecheck {
namespace {

// What a pipeline's arithmetic may depend on, besides the scheme.
struct Circumstances {
  int64_t tokens = 0;
  int64_t top_k = 0;
  int64_t capacity = 0;
  bool static_scales = false;
  bool gpt_oss = false;
  bool grouped_routing = false;
  bool small_blocks = false;  // those of fp8_block are under 128
};
using When = const Circumstances&;

// Adds `fields` for these schemes (all of the pipeline's if empty). What no rule gives is unconfirmed, and
// stays open.
struct Rule {
  std::string_view schemes;
  std::string_view fields;
  bool (*when)(When) = nullptr;
};

struct Pipeline {
  std::string_view name;
  std::string_view description;
  std::string_view schemes;  // empty: all
  std::string_view base;     // a pipeline whose rules come first
  std::vector<Rule> rules;
};

constexpr std::string_view kTritonSchemes = "bf16,fp16,fp8_tensor,fp8_channel,fp8_block,int8,int4_a16";
constexpr std::string_view kFp8 = "fp8_tensor,fp8_channel,fp8_block";
constexpr std::string_view kTrtllmSchemes = "bf16,fp8_tensor,fp8_block,mxfp8,mxfp4_a8,mxfp4_a16,nvfp4";
constexpr std::string_view kCutlassSchemes = "bf16,fp16,fp8_tensor,fp8_block,mxfp8,mxfp4_a8,nvfp4";

// Both libraries swap the operands of an FP8 tile of under 64 rows, so every tile runs on wgmma. Their INT8
// quantizer stays open: Triton divides by the hardware's approximate reciprocal, which decides ties.
std::vector<Rule> hopper_triton_rules(const std::vector<Rule>& own) {
  std::vector<Rule> rules{{"bf16,fp16", "unit=sm90"},
                          {"int4_a16", "unit=sm90 scaling=dequantize"},
                          {"int8", "unit=int8 scaling=row"},
                          {kFp8, "unit=sm90_wgmma_fp8 scaling=row"},
                          {"fp8_block", "interval=128 scaling=block"},
                          // A tile is never deeper than a block.
                          {"fp8_block", "interval=0", [](When c) { return c.small_blocks; }}};
  rules.insert(rules.end(), own.begin(), own.end());
  return rules;
}

// vLLM 0.10.2 swapped nothing, so its tile height decided the FP8 instruction. It summed few routes in 16
// bits.
std::vector<Rule> early_vllm_rules(std::string_view fp8_unit) {
  return {{kFp8, fp8_unit},
          {"fp8_block", "scaling=block x_quant=vllm_group act_quant=vllm_group"},
          {"", "combine=by_slot", [](When c) { return c.top_k >= 2 && c.top_k <= 4; }}};
}

const std::vector<Pipeline>& pipelines() {
  static const std::vector<Pipeline> table{
      {"exact",
       "every sum exact and rounded once, every function correctly rounded",
       "",
       "",
       {{"",
         "unit=exact round=out combine=exact epilogue= x_quant=default act_quant=default act_math=correct "
         "shared_gate=exact"}}},
      {"open", "nothing declared: any legal arithmetic", "", "", {}},
      {"vllm-triton",
       "vLLM's Triton fused_experts on any device",
       kTritonSchemes,
       "",
       {{"", "round=gemm1,act_fn,act,gemm2,weighted,out epilogue=sa,sw,bias,w act_math=correct combine=f32"},
        {"fp8_tensor", "x_quant=vllm_tensor act_quant=vllm_tensor"},
        {"fp8_tensor", "x_quant=static act_quant=static", [](When c) { return c.static_scales; }},
        {"fp8_channel", "x_quant=vllm_token act_quant=vllm_token"},
        {"fp8_block", "x_quant=vllm_group/apply=reciprocal act_quant=vllm_group/apply=reciprocal"}}},
      {"vllm-triton-sm90", "the same on Hopper, with vLLM's default tile heights", kTritonSchemes,
       "vllm-triton",
       hopper_triton_rules({{"fp8_block", "scaling=block_swapped", [](When c) { return c.tokens <= 64; }}})},
      {"vllm-triton-sm90-tile16", "vLLM 0.10.2 on Hopper, with tiles of 16 or 32 rows", kTritonSchemes,
       "vllm-triton-sm90", early_vllm_rules("unit=sm90_widened_fp8")},
      {"vllm-triton-sm90-tile64", "vLLM 0.10.2 on Hopper, with tiles of 64 rows or more", kTritonSchemes,
       "vllm-triton-sm90", early_vllm_rules("unit=sm90_wgmma_fp8")},
      {"sglang-triton",
       "SGLang's Triton fused_experts on any device",
       kTritonSchemes,
       "",
       {{"", "epilogue=sa*sw,bias,w"},
        {"fp8_tensor", "x_quant=static act_quant=static", [](When c) { return c.static_scales; }}}},
      {"sglang-triton-sm90", "the same on Hopper, with the default tile heights", kTritonSchemes,
       "sglang-triton", hopper_triton_rules({{"fp8_block", "scaling=block_product"}})},
      {"flashinfer-trtllm",
       "FlashInfer's TRT-LLM kernels; block FP8 quantizes GEMM1's output too",
       kTrtllmSchemes,
       "",
       {{"", "round=weight,gemm2,out combine=f32"},
        {"", "bias_dtype=bf16", [](When c) { return c.grouped_routing; }},
        {"fp8_tensor", "x_quant=static act_quant=static", [](When c) { return c.static_scales; }},
        {"fp8_block", "gemm1_quant=fp8_block act_quant=trtllm_group"},
        {"mxfp8,mxfp4_a8", "x_quant=flashinfer"},
        {"nvfp4", "x_quant=fast"}}},
      {"flashinfer-cutlass",
       "FlashInfer's CUTLASS kernels, whose fused finalize sums by atomics",
       kCutlassSchemes,
       "",
       {{"fp8_tensor", "x_quant=static act_quant=static", [](When c) { return c.static_scales; }},
        {"mxfp8,mxfp4_a8", "x_quant=flashinfer"},
        {"nvfp4", "x_quant=fast"}}},
      {"flashinfer-cutlass-unfused",
       "the same with use_fused_finalize=False",
       kCutlassSchemes,
       "flashinfer-cutlass",
       {{"", "round=gemm1,act,gemm2,out combine=f32 epilogue=sa*sw"},
        {"fp8_tensor", "round=gemm1,gemm2,out"}}},
      {"aiter",
       "AITER's two-stage fused_moe, whose MXFP4 activations depend on the batch size",
       "bf16,fp16,fp8_tensor,fp8_channel,fp8_block,int8,mxfp4,mxfp4_a8,mxfp4_a16",
       "",
       {{"fp8_block", "x_quant=aiter_group"},
        {"mxfp4,mxfp4_a8", "x_quant=aiter_kernel"},
        {"mxfp4", "x_quant=none act_quant=none", [](When c) { return c.gpt_oss && c.tokens < 256; }}}},
      {"aiter-megamoe",
       "AITER's MegaMoEV2; past a capacity of 1024, routes travel as MXFP8",
       "mxfp4_a8",
       "",
       {{"", "x_quant=aiter_kernel act_quant=aiter_megamoe_mid round=weighted,out epilogue=w combine=f32"},
        {"", "round=out route_quant=mxfp8:rceil", [](When c) { return c.capacity > 1024; }}}},
      {"kunlun",
       "vLLM-Kunlun's INT8 operators, which are closed: the router weight enters last",
       "int8",
       "",
       {{"", "epilogue=sa,sw"}}},
      {"transformers-grouped-mm",
       "transformers' grouped_mm and batched_mm experts, with fp32 router weights",
       "bf16,fp16",
       "",
       {{"", "round=gemm1,bias,act_fn,act,gemm2,routed,out epilogue= combine=f32 act_math=correct"},
        {"", "round=gemm1,bias,act_steps,act_fn,act,gemm2,routed,out", [](When c) { return c.gpt_oss; }}}},
      {"transformers-eager",
       "transformers' eager experts, which add in 16 bits by expert",
       "bf16,fp16",
       "transformers-grouped-mm",
       {{"", "round=gemm1,bias,act_fn,act,gemm2,weighted,routed,out combine=by_expert"},
        {"", "round=gemm1,bias,act_steps,act_fn,act,gemm2,weighted,routed,out",
         [](When c) { return c.gpt_oss; }}}},
  };
  return table;
}

bool covers(std::string_view schemes, std::string_view scheme) {
  const std::vector<std::string> names = split_list(schemes);
  return names.empty() || std::ranges::find(names, scheme) != names.end();
}

Circumstances circumstances_of(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  const Tensor x = problem.find("x");
  return {.tokens = x ? x.dim(0) : 0,
          .top_k = layer != nullptr ? layer->top_k : 0,
          .capacity = layer != nullptr ? layer->capacity.value_or(0) : 0,
          .static_scales = static_cast<bool>(problem.find("x_scale")),
          .gpt_oss = activation_of(problem).beta == 1,
          .grouped_routing = router_of(problem).value_or(Router()).n_group > 1,
          .small_blocks = scheme_of(problem).value_or(Scheme()).weights.block_cols < 128};
}

void add_fields(Params& params, std::string_view fields) {
  for (const std::string& field : split_list(fields, ' ')) {
    const size_t equals = field.find('=');
    const std::string value = field.substr(equals + 1);
    int64_t number = 0;
    const bool numeric = std::from_chars(value.data(), value.data() + value.size(), number).ec == std::errc();
    params.set(field.substr(0, equals), numeric ? Params::Value(number) : Params::Value(value));
  }
}

Params fields_of(const Pipeline& pipeline, std::string_view scheme, When circumstances) {
  Params params;
  if (!pipeline.base.empty())
    params = fields_of(find_by_name(pipelines(), pipeline.base, "profile"), scheme, circumstances);
  for (const Rule& rule : pipeline.rules) {
    if (covers(rule.schemes, scheme) && (rule.when == nullptr || rule.when(circumstances)))
      add_fields(params, rule.fields);
  }
  return params;
}

}  // namespace

std::vector<NamedProfileInfo> named_profiles() {
  std::vector<NamedProfileInfo> infos;
  for (const Pipeline& pipeline : pipelines()) {
    infos.push_back({std::string(pipeline.name), std::string(pipeline.description),
                     pipeline.schemes.empty() ? scheme_names() : split_list(pipeline.schemes)});
  }
  return infos;
}

bool is_named_profile(const std::string& name) {
  return std::ranges::any_of(named_profiles(),
                             [&](const NamedProfileInfo& info) { return same_name(info.name, name); });
}

std::optional<Profile> named_profile(std::string_view name, const Problem& problem) {
  const Pipeline& pipeline = find_by_name(pipelines(), name, "profile");
  const std::optional<Scheme> scheme = scheme_of(problem);
  if (scheme && !covers(pipeline.schemes, scheme->name)) return std::nullopt;
  Params params = fields_of(pipeline, scheme ? scheme->name : "", circumstances_of(problem));
  params.set("name", std::string(pipeline.name));
  // No NVIDIA unit takes AMD's FP8.
  if (scheme && scheme->fnuz && params.text("unit", "").starts_with("sm")) return std::nullopt;
  return profile_from_params(params);
}

Profile declared_profile(const Params& declared, const Problem& problem) {
  const std::string name = declared.text("name", "");
  const bool only_a_name = !name.empty() && declared.entries().size() == (declared.has("format") ? 2U : 1U);
  if (!only_a_name && !is_named_profile(name)) return profile_from_params(declared);
  const std::optional<Profile> base = named_profile(name, problem);
  if (!base) refuse("the profile {} has no arithmetic for scheme {}", name, scheme_of(problem).value().name);
  Params fields = to_params(*base);
  fields.merge(declared);
  return profile_from_params(fields);
}

}  // namespace moecheck
