#include "scheme.h"

#include <algorithm>

namespace cpu_backend {
namespace {

// Every other scheme with quantized weights is called WEIGHTS_ACTIVATIONS.
std::string_view spelled_out(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kShortNames[] = {
      {"fp8_tensor", "fp8_tensor_fp8_tensor"},
      {"fp8_channel", "fp8_channel_fp8_token"},
      {"fp8_block", "fp8_block_fp8_block"},
      {"mxfp8", "mxfp8_mxfp8"},
      {"mxfp4", "mxfp4_mxfp4"},
      {"mxfp4_a8", "mxfp4_mxfp8"},
      {"nvfp4", "nvfp4_nvfp4"},
      {"nvfp4_token", "nvfp4_nvfp4_token"},
      {"int8", "int8_int8"},
      {"int4_a8", "int4_fp8_token"},
      {"bf16", "a16_a16"},
      {"fp16", "a16_a16"}};
  const auto* found = std::ranges::find(kShortNames, name, [](const auto& entry) { return entry.first; });
  return found == std::end(kShortNames) ? name : found->second;
}

Scheme scheme_named(const Call& call, std::string_view name, int64_t group) {
  const Type dtype = float_parameter(call, "dtype", name == "fp16" ? Type::Fp16 : Type::Bf16);
  const Type fp8 = moecheck_int(&call, "fnuz", 0) != 0 ? Type::E4m3Fnuz : Type::E4m3;
  const std::pair<std::string_view, Storage> formats[] = {
      {"a16", {dtype}},
      {"fp8_tensor", {fp8, Coverage::Tensor}},
      {"fp8_channel", {fp8, Coverage::Row}},
      {"fp8_token", {fp8, Coverage::Row}},
      {"fp8_block", {fp8, Coverage::Block, Type::F32, group, group}},
      {"mxfp8", {Type::E4m3, Coverage::Block, Type::E8m0, 1, 32}},
      {"mxfp4", {Type::E2m1, Coverage::Block, Type::E8m0, 1, 32}},
      {"nvfp4", {Type::E2m1, Coverage::Block, Type::E4m3, 1, 16}},
      {"nvfp4_token", {Type::E2m1, Coverage::Block, Type::E4m3, 1, 16, true}},
      {"int8", {Type::Int8, Coverage::Row}},
      {"int8_group", {Type::Int8, Coverage::Block, dtype, 1, group}},
      {"int4", {Type::Uint4, Coverage::Block, dtype, 1, group}},
  };
  const std::string_view pair = spelled_out(name);
  for (const auto& [first, weights] : formats) {
    if (!pair.starts_with(first) || pair.size() == first.size() || pair[first.size()] != '_') continue;
    for (auto [second, activations] : formats) {
      if (pair.substr(first.size() + 1) != second) continue;
      activations.block_rows = 1;
      Scheme scheme{dtype, weights, activations};
      // Beside MXFP8, a shared expert's FP8 is never fnuz.
      if (first == "mxfp8" && activations.element == fp8) scheme.activations.element = Type::E4m3;
      if (second == "mxfp8" && weights.element == fp8) scheme.weights.element = Type::E4m3;
      return scheme;
    }
  }
  throw Unsupported("the scheme " + std::string(name));
}

}  // namespace

Scheme read_scheme(const Call& call) {
  return scheme_named(call, moecheck_text(&call, "scheme", ""), moecheck_int(&call, "group_size", 128));
}

Scheme read_shared_scheme(const Call& call) {
  const std::string_view name = moecheck_text(&call, "shared_scheme", "");
  const int64_t usual =
      name == moecheck_text(&call, "scheme", "") ? moecheck_int(&call, "group_size", 128) : 128;
  return scheme_named(call, name, moecheck_int(&call, "shared_group_size", usual));
}

}  // namespace cpu_backend
