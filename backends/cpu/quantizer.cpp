#include "quantizer.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "host.h"

namespace cpu_backend {
namespace {

constexpr float kLeastAmax = 1e-10F;
constexpr float kLargestE2m1 = 6;
constexpr float kLargestE4m3 = 448;

// vLLM's per_token_quant_int8.
float encode_int8(std::span<float> row) {
  const float amax = std::max(largest_magnitude(row), kLeastAmax);
  for (float& value : row) value = nearest(Type::Int8, std::round(value * (127 / amax)));
  return amax / 127;
}

float power_of_two_above(float value) {
  int exponent = 0;
  const float fraction = std::frexp(std::clamp(value, 0x1p-127F, 0x1p127F), &exponent);
  return std::ldexp(1.0F, fraction == 0.5F ? exponent - 1 : exponent);
}

// The least power of two under which nothing clips.
float encode_mx(Type element, std::span<float> group) {
  const float needed = largest_magnitude(group) / (element == Type::E2m1 ? kLargestE2m1 : kLargestE4m3);
  const float scale = power_of_two_above(needed);
  for (float& value : group) value /= scale;
  round_each(element, group);
  return scale;
}

// vLLM's NVFP4 emulation.
float encode_nvfp4(std::span<float> group, float outer_scale) {
  const float global = std::min(1 / outer_scale, std::numeric_limits<float>::max());
  const float scale = nearest(Type::E4m3, global * (largest_magnitude(group) * (1 / kLargestE2m1)));
  const float factor = scale == 0 ? 0 : 1 / (scale * (1 / global));
  for (float& value : group) value = value * factor == 0 ? 0 : value * factor;
  round_each(Type::E2m1, group);
  return scale;
}

}  // namespace

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));  // passes over NaN
  return largest;
}

Quantizer::Quantizer(const Call& call, const Storage& storage, const char* static_scale)
    : storage_(storage),
      static_scale_(moecheck_input(&call, static_scale)),
      powers_of_two_(moecheck_output(&call, "scale") != nullptr &&
                     choice(call, "scale_layout", {"rows", "columns", "packed"}) == 2) {}

const char* Quantizer::variant() const {
  if (storage_.element == Type::Int8) return "vllm_triton";
  if (storage_.scale == Type::E8m0) return "rceil";
  if (storage_.scale == Type::E4m3) return "ref";
  if (storage_.coverage == Coverage::Tensor)
    return static_scale_ != nullptr ? "static" : "vllm_native_tensor";
  if (powers_of_two_) return "vllm_group_ue8m0";
  return storage_.coverage == Coverage::Row ? "vllm_token" : "vllm_group";
}

// Of vLLM's quantizers, only that for groups uses the whole range of e4m3fnuz.
float Quantizer::fp8_limit() const {
  if (storage_.element != Type::E4m3Fnuz) return kLargestE4m3;
  return storage_.coverage == Coverage::Block ? 240 : 224;
}

float Quantizer::tensor_scale(float amax) const {
  if (static_scale_ != nullptr) return load(Type::F32, static_scale_->data, 0);
  if (storage_.element == Type::E2m1) return amax == 0 ? 1 : amax / (kLargestE2m1 * kLargestE4m3);
  return std::max(amax / fp8_limit(), 1 / (512 * fp8_limit()));
}

float Quantizer::encode_fp8(std::span<float> group, float outer_scale) const {
  const float limit = fp8_limit();
  const bool per_tensor = storage_.coverage == Coverage::Tensor;
  const bool per_block = storage_.coverage == Coverage::Block;
  const float amax = largest_magnitude(group);
  float scale = per_block ? std::max(amax, kLeastAmax) / limit : std::max(amax / limit, 1 / (512 * limit));
  if (powers_of_two_) scale = power_of_two_above(std::max(scale, kLeastAmax));
  const float for_nan = per_block ? -limit : limit;
  for (float& value : group) {
    const float scaled = per_tensor ? value * (1 / outer_scale) : value / scale;
    // As in vLLM's kernels, the clamp turns NaN into one of its ends.
    value = std::isnan(scaled) ? for_nan : std::min(std::max(scaled, -limit), limit);
  }
  round_each(storage_.element, group);
  return per_tensor ? 1 : scale;
}

float Quantizer::encode_group(std::span<float> group, float outer_scale) const {
  if (storage_.element == Type::Int8) return encode_int8(group);
  if (storage_.scale == Type::E8m0) return encode_mx(storage_.element, group);
  if (storage_.scale == Type::E4m3) return encode_nvfp4(group, outer_scale);
  return encode_fp8(group, outer_scale);
}

void Quantizer::apply(Rows& rows, const QuantizedOutputs& outputs, float other_amax) const {
  if (!active()) return;
  const bool per_tensor = storage_.coverage == Coverage::Tensor;
  const bool has_outer_scale = per_tensor || storage_.scale == Type::E4m3;
  const float common_scale =
      has_outer_scale ? tensor_scale(std::max(largest_magnitude(rows.values), other_amax)) : 1;
  if (per_tensor) store_values(outputs.scales, 0, {&common_scale, 1});

  const int64_t size = storage_.coverage == Coverage::Block ? storage_.block_columns : rows.width;
  const int64_t groups = blocks_in(rows.width, size);
  const int64_t code_stride = storage_.element == Type::E2m1 ? 2 * blocks_in(rows.width, 2) : rows.width;
  for_each_row(rows.count, rows.width, [&](int64_t row) {
    const int64_t shown = outputs.rows.empty() ? row : outputs.rows[row];
    const float outer_scale = storage_.global_per_row
                                  ? largest_magnitude(rows[row]) * (1 / (kLargestE2m1 * kLargestE4m3))
                                  : common_scale;
    store_values(outputs.row_scales, shown, {&outer_scale, 1});
    for (int64_t g = 0; g < groups; ++g) {
      const std::span<float> group = rows[row].subspan(g * size, std::min(size, rows.width - g * size));
      const float scale = encode_group(group, outer_scale);
      if (outputs.group_scales != nullptr) (*outputs.group_scales)[row][g] = scale;
      if (shown >= 0 && outputs.codes != nullptr) {
        store(storage_.element, group, outputs.codes->data, shown * code_stride + g * size);
      }
      if (shown >= 0 && outputs.scales != nullptr && !per_tensor) {
        store(storage_.scale, {&scale, 1}, outputs.scales->data, shown * groups + g);
      }
      for (float& value : group) value = value * scale * outer_scale;
    }
  });
}

}  // namespace cpu_backend
