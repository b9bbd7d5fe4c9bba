#include "scheme.h"

#include <algorithm>
#include <array>
#include <bit>

#include "../plumbing/scheme_names.h"
#include "errors.h"

namespace cuda_backend {
namespace {

constexpr int kUsualGroup = 128;
constexpr int kGivenGroup = -1;  // stands for the call's group size

// With the code that goes with any activations.
constexpr auto kWeightFormats = std::to_array<WeightFormat>({
    {"a16", WeightCode::Wide},
    {"fp8_tensor", WeightCode::Byte, false, ScaleCode::None, 0, 1, "_scale"},
    {"fp8_channel", WeightCode::Byte, false, ScaleCode::None, 0, 1, "_scale"},
    {"fp8_block", WeightCode::Byte, false, ScaleCode::F32, kGivenGroup, kGivenGroup},
    {"mxfp8", WeightCode::Byte, false, ScaleCode::E8m0, 32},
    {"mxfp4", WeightCode::Mxfp4, false, ScaleCode::E8m0, 32},
    {"nvfp4", WeightCode::Nvfp4, false, ScaleCode::E4m3, 16, 1, "_scale2"},
    {"int8", WeightCode::Byte, true, ScaleCode::None, 0, 1, "_scale"},
    {"int8_group", WeightCode::Byte, true, ScaleCode::Dtype, kGivenGroup},
    {"int4", WeightCode::Int4, true, ScaleCode::Dtype, kGivenGroup},
});

constexpr auto kActivationFormats = std::to_array<std::pair<std::string_view, ActivationFormat>>({
    {"a16", {Quantizer::None}},
    {"fp8_tensor", {Quantizer::Fp8Tensor}},
    {"fp8_token", {Quantizer::Fp8Token}},
    {"fp8_block", {Quantizer::Fp8Group, kGivenGroup}},
    {"int8", {Quantizer::Int8Token}},
    {"mxfp8", {Quantizer::Mxfp8, 32}},
    {"mxfp4", {Quantizer::Mxfp4, 32}},
    {"nvfp4", {Quantizer::Nvfp4, 16}},
    {"nvfp4_token", {Quantizer::Nvfp4Token, 16}},
});

Scheme find_pair(std::string_view name) {
  const std::string_view pair = plumbing::spelled_out(name);
  for (const WeightFormat& weights : kWeightFormats) {
    for (const auto& [ending, activations] : kActivationFormats) {
      if (pair.starts_with(weights.name) && pair.ends_with(ending) &&
          pair.size() == weights.name.size() + 1 + ending.size())
        return {weights, activations};
    }
  }
  throw Unsupported("scheme " + std::string(name) + " is not implemented");
}

void set_group(Scheme& scheme, int64_t group) {
  if (scheme.weights.block_columns == kGivenGroup) {
    require(group > 0 && group % 32 == 0 && group <= 1 << 28, "group_size must be a multiple of 32");
    scheme.weights.block_columns = static_cast<int>(group);
    if (scheme.weights.block_rows == kGivenGroup) scheme.weights.block_rows = static_cast<int>(group);
  }
  if (scheme.activations.group == kGivenGroup) {
    require(group >= 16 && group <= ActivationFormat::kMaxGroup && std::has_single_bit<uint64_t>(group),
            "the group_size of FP8 activations must be a power of two up to 256");
    scheme.activations.group = static_cast<int>(group);
  }
}

// The 8-bit units take two operands of one kind, whose scales both cover whole rows or both cover a step.
WeightCode fastest_code(const Scheme& scheme) {
  const WeightFormat& weights = scheme.weights;
  const Quantizer quantizer = scheme.activations.quantizer;
  if (weights.code != WeightCode::Byte) return weights.code;
  if (weights.block_scales == ScaleCode::F32 && quantizer == Quantizer::Fp8Group)
    return weights.block_columns == kStepBytes ? WeightCode::E4m3 : weights.code;
  if (weights.block_scales != ScaleCode::None) return weights.code;
  if (weights.integer) return quantizer == Quantizer::Int8Token ? WeightCode::Int8 : weights.code;
  return quantizer == Quantizer::Fp8Tensor || quantizer == Quantizer::Fp8Token ? WeightCode::E4m3
                                                                               : weights.code;
}

Scheme make_scheme(const Call& call, std::string_view name, int64_t group) {
  Scheme scheme = find_pair(name);
  require(!call.flag("fnuz", false), "e4m3fnuz is AMD's format; NVIDIA's matrix units do not have it");
  scheme.dtype = call.dtype("dtype", name == "fp16" ? "fp16" : "bf16");
  require(scheme.dtype != Dtype::F32, "dtype must be bf16 or fp16");
  set_group(scheme, group);
  scheme.weights.code = fastest_code(scheme);
  return scheme;
}

}  // namespace

Scheme plain_scheme(Dtype dtype) { return {.weights = {.code = WeightCode::Wide}, .dtype = dtype}; }

Scheme read_scheme(const Call& call) {
  return make_scheme(call, call.text("scheme", ""), call.integer("group_size", kUsualGroup));
}

Scheme read_shared_scheme(const Call& call) {
  const std::string_view routed = call.text("scheme", "");
  const std::string_view name = call.has_param("shared_scheme") ? call.text("shared_scheme", "") : routed;
  const int64_t group = name == routed ? call.integer("group_size", kUsualGroup) : kUsualGroup;
  return make_scheme(call, name, call.integer("shared_group_size", group));
}

ActivationFormat choose_quantizer(const Scheme& scheme, const Call& call, const std::string& static_scale) {
  const Quantizer quantizer = scheme.activations.quantizer;
  require(quantizer != Quantizer::Nvfp4 || call.has(static_scale), "nvfp4 needs the tensor " + static_scale);
  const bool writes_exponents =
      call.op() == "activation_quantize" && call.text("scale_layout", "") == "packed";
  if (quantizer == Quantizer::Fp8Group && writes_exponents)
    return {Quantizer::Fp8PowerOfTwo, scheme.activations.group};
  const bool is_static = quantizer == Quantizer::Fp8Tensor && call.has(static_scale);
  return is_static ? ActivationFormat{Quantizer::Fp8Static} : scheme.activations;
}

const char* variant_name(Quantizer quantizer) {
  constexpr std::array kNames{"default",
                              "aiter_group",
                              "sglang_group_v2_ue8m0",
                              "deepep",
                              "fp8_token",
                              "vllm_native_tensor",
                              "static",
                              "int8_token_rne",
                              "rceil",
                              "rceil",
                              "ref",
                              "ref"};
  return kNames.at(static_cast<size_t>(quantizer));
}

}  // namespace cuda_backend
