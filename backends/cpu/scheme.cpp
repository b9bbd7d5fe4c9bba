#include "scheme.h"

#include <algorithm>

#include "../plumbing/scheme_names.h"

namespace cpu_backend {
namespace {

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
  const std::string_view pair = plumbing::spelled_out(name);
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
