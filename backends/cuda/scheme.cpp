#include "scheme.h"

#include <algorithm>
#include <array>

#include "errors.h"

namespace cuda_backend {
namespace {

constexpr auto kSchemes = std::to_array<Scheme>({
    {"bf16", WeightCode::Wide, Quantizer::None},
    {"fp16", WeightCode::Wide, Quantizer::None},
    {"fp8_tensor", WeightCode::E4m3, Quantizer::Fp8Tensor, 0, "_scale"},
    {"fp8_channel", WeightCode::E4m3, Quantizer::Fp8Token, 0, "_scale"},
    {"fp8_block", WeightCode::E4m3, Quantizer::Fp8Group, kFp8Group},
    {"mxfp8", WeightCode::Mxfp8, Quantizer::Mxfp8, 32},
    {"mxfp4", WeightCode::Mxfp4, Quantizer::Mxfp4, 32},
    {"mxfp4_a8", WeightCode::Mxfp4, Quantizer::Mxfp8, 32},
    {"mxfp4_a16", WeightCode::Mxfp4, Quantizer::None, 32},
    {"nvfp4", WeightCode::Nvfp4, Quantizer::Nvfp4, 16, "_scale2"},
    {"int8", WeightCode::Int8, Quantizer::Int8Token, 0, "_scale"},
    {"int4_a16", WeightCode::Int4, Quantizer::None, 128},
});

}  // namespace

Scheme read_scheme(const Call& call, const std::string& key) {
  const std::string_view name = call.text(key, "");
  const auto* row = std::ranges::find(kSchemes, name, &Scheme::name);
  require(row != kSchemes.end(), "scheme " + std::string(name) + " is not implemented");
  require(!call.flag("fnuz", false), "e4m3fnuz is AMD's format; NVIDIA's matrix units do not have it");
  Scheme scheme = *row;
  scheme.dtype = call.dtype("dtype", name == "fp16" ? "fp16" : "bf16");
  require(scheme.dtype != Dtype::F32, "dtype must be bf16 or fp16");
  if (scheme.weights == WeightCode::Int4) {
    const int64_t group = call.integer("group_size", scheme.block_columns);
    require(group > 0 && group % 32 == 0 && group <= 1 << 28, "group_size must be a multiple of 32");
    scheme.block_columns = static_cast<int>(group);
  }
  return scheme;
}

Quantizer choose_quantizer(const Scheme& scheme, const Call& call, const std::string& static_scale) {
  require(scheme.activations != Quantizer::Nvfp4 || call.has(static_scale),
          "nvfp4 needs the tensor " + static_scale);
  const bool is_static = scheme.activations == Quantizer::Fp8Tensor && call.has(static_scale);
  return is_static ? Quantizer::Fp8Static : scheme.activations;
}

const char* variant_name(Quantizer quantizer) {
  constexpr std::array kNames{"default", "aiter_group",    "fp8_token", "vllm_native_tensor",
                              "static",  "int8_token_rne", "rceil",     "rceil",
                              "ref"};
  return kNames.at(static_cast<size_t>(quantizer));
}

}  // namespace cuda_backend
