#pragma once

#include <string_view>
#include <utility>

namespace plumbing {

// A scheme's name as WEIGHTS_ACTIVATIONS. Only those listed here have a shorter one.
inline std::string_view spelled_out(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kShortNames[] = {
      {"bf16", "a16_a16"},
      {"fp16", "a16_a16"},
      {"fp8_tensor", "fp8_tensor_fp8_tensor"},
      {"fp8_channel", "fp8_channel_fp8_token"},
      {"fp8_block", "fp8_block_fp8_block"},
      {"mxfp8", "mxfp8_mxfp8"},
      {"mxfp4", "mxfp4_mxfp4"},
      {"mxfp4_a8", "mxfp4_mxfp8"},
      {"nvfp4", "nvfp4_nvfp4"},
      {"nvfp4_token", "nvfp4_nvfp4_token"},
      {"int8", "int8_int8"},
      {"int4_a8", "int4_fp8_token"}};
  for (const auto& [short_name, pair] : kShortNames) {
    if (name == short_name) return pair;
  }
  return name;
}

}  // namespace plumbing
