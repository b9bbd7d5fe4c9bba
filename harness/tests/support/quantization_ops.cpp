#include <algorithm>
#include <array>

#include "harness/tests/support/outside_ops.h"
#include "harness/tests/support/stack_tensors.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/layer/sharding.h"
#include "reference/layouts/maps.h"
#include "reference/ops/problem.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/int4.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/weight_preparation.h"

namespace moecheck {
namespace {

struct EncodeMode {
  std::string_view name;
  Overflow overflow;
  Rounding rounding;
};
constexpr std::array<EncodeMode, 5> kEncodeModes{{{"sat", Overflow::Saturate, Rounding::NearestEven},
                                                  {"nosat", Overflow::InfinityOrNan, Rounding::NearestEven},
                                                  {"nearest", Overflow::InfinityOrNan, Rounding::NearestEven},
                                                  {"up", Overflow::Saturate, Rounding::AwayFromZero},
                                                  {"zero", Overflow::Saturate, Rounding::TowardZero}}};

Tensor f32_list(const std::vector<float>& values) { return f32_tensor({std::ssize(values)}, values); }

std::vector<float> floats(const TensorMap& inputs, std::string_view name, int64_t count) {
  const Tensor& tensor = require_tensor(inputs, name);
  if (tensor.size() != count)
    refuse("the tensor '{}' must have {} elements, not {}", name, count, tensor.size());
  return to_floats(tensor);
}

std::optional<float> optional_scalar(const TensorMap& inputs, std::string_view name) {
  return inputs.contains(name) ? std::optional(floats(inputs, name, 1)[0]) : std::nullopt;
}

int64_t block_size(int64_t size) {
  if (size < 1 || size > (1 << 24))
    refuse("a group or block must have from 1 to 2^24 elements, not {}", size);
  return size;
}

Quantization fp8_blocks(const Params& params) {
  const std::vector<std::string> sizes = params.list("block");
  const auto is_size = [](const std::string& text) {
    return text.size() < 9 && text.find_first_not_of("0123456789") == std::string::npos;
  };
  if (sizes.size() != 2 || !std::ranges::all_of(sizes, is_size))
    refuse("the parameter 'block' must be two sizes");
  return {&kE4m3, &kF32, block_size(std::stoi(sizes[0])), block_size(std::stoi(sizes[1]))};
}

const Format& narrow_format(const Params& params, int most_bits = 8) {
  const Format& format = find_format(params.text("format"));
  if (format.bits > most_bits)
    refuse("this op takes formats of at most {} bits, not {}", most_bits, format.name);
  return format;
}

Tensor transposed(const Tensor& tensor) {
  IndexMap map(tensor.shape());
  layouts::transpose(map);
  return map.apply(tensor);
}

// One 4-bit code in each byte.
Tensor unpacked(const Tensor& packed, const Shape& shape) {
  std::vector<float> codes = decode_all(kUint4, packed);
  codes.resize(element_count(shape));
  return encode_all(kInt8, shape, codes).reinterpreted(DType::U8, shape);
}

std::vector<float> every_value(const Format& format) {
  std::vector<float> values(size_t{1} << format.bits);
  for (uint32_t code = 0; code < values.size(); ++code) values[code] = decode(format, code);
  return values;
}

TensorMap encode_values(const Params& params, const std::vector<float>& values) {
  const Format& format = narrow_format(params, 16);
  const EncodeMode& mode = find_by_name(kEncodeModes, params.text("mode"), "encoding mode");
  Tensor codes(format.bits == 16 ? DType::U16 : DType::U8, {std::ssize(values)});
  encode_run(format, values, codes.mutable_bytes().data(), mode.overflow, mode.rounding);
  return {{"code", format.packed() ? unpacked(codes, codes.shape()) : codes}};
}

TensorMap codes_and_scale(const Matrix& matrix, const Quantization& quantization) {
  const TensorMap tensors = write_activation(matrix, "q", quantization);
  const Tensor& scale = tensors.at("q_scale");
  return {{"q", tensors.at("q")}, {"scale", quantization.per_tensor() ? scale.reshaped({1}) : scale}};
}

TensorMap quantize_x(const Params& params, const TensorMap& inputs, const Quantization& quantization) {
  return codes_and_scale(quantize(require_tensor(inputs, "x"), quantization, params.text("variant")),
                         quantization);
}

TensorMap fp8_quant(const Params& params, const TensorMap& inputs) {
  const std::span<const QuantizerVariant> variants = quantizer_variants();
  const QuantizerVariant& variant = find_by_name(variants, params.text("variant"), "quantizer");
  Quantization quantization{&narrow_format(params), &kF32};
  if (variant.family <= QuantizerFamily::Fp8Tensor) quantization.block_rows = kWholeAxis;
  if (variant.family == QuantizerFamily::Fp8Group)
    quantization.block_cols = block_size(params.integer("group"));
  std::string text = fmt::format("{}/qmax={}", variant.name, params.real("qmax"));
  if (const auto cap = optional_scalar(inputs, "scale_ub")) text += fmt::format("/amax_cap={}", *cap);
  return codes_and_scale(
      quantize(require_tensor(inputs, "x"), quantization, text, optional_scalar(inputs, "scale")),
      quantization);
}

TensorMap nvfp4_quant(const Params& params, const TensorMap& inputs) {
  const Quantization quantization = find_scheme("nvfp4").activations;
  const GroupQuantizer quantizer = GroupQuantizer(quantization, params.text("variant"))
                                       .with_global_divisor(floats(inputs, "global_scale", 1)[0]);
  return codes_and_scale(quantize(require_tensor(inputs, "x"), quantizer), quantization);
}

TensorMap int8_expert_prepare(const Params& params, const TensorMap& inputs) {
  const Quantization quantization = find_scheme("int8").weights;
  const Tensor& gate = require_tensor(inputs, "w1");
  const ChannelCut cut = equal_cut(gate.dim(0), {params.integer("tp_size"), params.integer("tp_rank")});
  const Tensor w13 =
      stack_tensors({gate, require_tensor(inputs, "w3")}).reshaped({2 * gate.dim(0), gate.dim(1)});
  const TensorMap shards{{"w13", cut_channels(w13, cut, {.runs = 2})},
                         {"w2", cut_channels(require_tensor(inputs, "w2"), cut, {.axis = 1})}};
  TensorMap outputs;
  for (const auto& [name, shard] : shards) {
    const Matrix matrix = quantize(shard, quantization, default_weight_quantizer(quantization));
    outputs[name + "_q"] = matrix.codes;
    outputs[name + "_max"] = f32_list(kunlun_row_maxima(matrix));
  }
  return outputs;
}

TensorMap int4_group_quant(const Params& params, const TensorMap& inputs) {
  const Tensor w = transposed(require_tensor(inputs, "w"));
  const Format& dtype = float_format(w.dtype());
  const Quantization quantization =
      find_scheme("int4_a16", {&dtype, false, block_size(params.integer("group"))}).weights;
  const std::string variant = params.text("variant");
  const Matrix matrix = quantize(w, quantization, variant);
  const Int4Packing packing =
      parse_quantizer(variant, quantization).asymmetric ? Int4Packing::Awq : Int4Packing::Gptq;
  return {{"q", transposed(unpacked(matrix.codes, w.shape()))},
          {"qweight", pack_int4(matrix.codes, packing)},
          {"scale", transposed(matrix.block_scale)},
          {"zero", transposed(matrix.zero)},
          {"w_dequant", transposed(encode_all(dtype, w.shape(), to_floats(dequantize(matrix))))}};
}

TensorMap fnuz_normalize(const Params& /*params*/, const TensorMap& inputs) {
  TensorMap outputs;
  for (const auto& [name, tensor] : inputs)
    outputs[name + "_out"] = name == "w" ? fnuz_codes(tensor) : fnuz_scales(tensor);
  return outputs;
}

TensorMap w13_requantize(const Params& params, const TensorMap& inputs) {
  constexpr EnumNames<bool, 2> kScaleIsFp16{"variant", {"scale_f32", "scale_f16"}};
  const Format& old_scale = kScaleIsFp16.parse(params.text("variant")) ? kFp16 : kF32;
  const Quantization quantization = find_scheme("fp8_tensor").weights;
  const std::shared_ptr<const ExpertStore> experts = stacked_experts(inputs);
  std::vector<Tensor> codes;
  std::vector<Tensor> scales;
  for (int64_t expert = 0; expert < experts->count(); ++expert) {
    Matrix w13 =
        read_matrix(experts->expert(expert), "w13", quantization, require_tensor(inputs, "w13").dim(-1));
    if (&narrow_format(params) == &kE4m3Fnuz) w13 = to_fnuz(w13);
    const TensorMap merged = write_weight(requantize_to_largest_scale(w13, old_scale), "w13", quantization);
    codes.push_back(merged.at("w13"));
    scales.push_back(merged.at("w13_scale"));
  }
  return {{"w13_out", stack_tensors(codes)}, {"w13_scale_out", stack_tensors(scales)}};
}

TensorMap trtllm_fp8_scales(const Params& /*params*/, const TensorMap& inputs) {
  const int64_t experts = require_tensor(inputs, "w2_scale").size();
  const float a1 = largest_magnitude(floats(inputs, "w13_input_scale", experts));
  const float a2 = largest_magnitude(floats(inputs, "w2_input_scale", experts));
  const TrtllmScales scales =
      trtllm_scales({a1}, floats(inputs, "w13_scale", experts), {a2}, floats(inputs, "w2_scale", experts));
  return {{"a1", f32_list({a1})},
          {"a2", f32_list({a2})},
          {"output1", scales.linear},
          {"output1_gate", scales.gate},
          {"output2", scales.output}};
}

TensorMap trtllm_nvfp4_scales(const Params& params, const TensorMap& inputs) {
  constexpr EnumNames<bool, 2> kOverAllExperts{"variant", {"per_expert", "global_max"}};
  const int64_t experts = require_tensor(inputs, "w2_scale_2").size();
  const std::vector<float> input_pairs = floats(inputs, "w13_input_scale", 2 * experts);
  const std::vector<float> weight_pairs = floats(inputs, "w13_scale_2", 2 * experts);
  std::vector<float> a1(experts);
  std::vector<float> a2 = floats(inputs, "w2_input_scale", experts);
  std::vector<float> gate_scale(experts);  // upstream drops that of the up half
  for (int64_t expert = 0; expert < experts; ++expert) {
    a1[expert] = std::max(input_pairs[2 * expert], input_pairs[2 * expert + 1]);
    gate_scale[expert] = weight_pairs[2 * expert];
  }
  if (kOverAllExperts.parse(params.text("variant"))) {
    a1.assign(experts, largest_magnitude(a1));
    a2.assign(experts, largest_magnitude(a2));
  }
  const TrtllmScales scales = trtllm_scales(a1, gate_scale, a2, floats(inputs, "w2_scale_2", experts));
  return {{"a1_gscale", scales.x_divisor},
          {"a2_gscale", scales.act_divisor},
          {"g1_alphas", scales.gate},
          {"g2_alphas", scales.output},
          {"g1_scale_c", scales.linear}};
}

TensorMap block_fp8_to_mxfp4(const Params& params, const TensorMap& inputs) {
  const Matrix weight = read_matrix(inputs, "w", fp8_blocks(params), require_tensor(inputs, "w").dim(-1));
  const Quantization target = find_scheme("mxfp4").weights;
  TensorMap outputs = codes_and_scale(requantize_through_bf16(weight, target), target);
  outputs["w_bf16"] = dequantize_to(kBf16, weight);
  return outputs;
}

}  // namespace

std::vector<VectorOp> quantization_vector_ops() {
  using Inputs = const TensorMap&;
  return {
      {"decode_table",
       [](const Params& params, Inputs) {
         return TensorMap{{"value", f32_list(every_value(narrow_format(params, 16)))}};
       }},
      {"encode_bf16_table",
       [](const Params& params, Inputs) { return encode_values(params, every_value(kBf16)); }},
      {"encode", [](const Params& params,
                    Inputs inputs) { return encode_values(params, to_floats(require_tensor(inputs, "x"))); }},
      {"fp8_quant", fp8_quant},
      {"fp8_block_quant",
       [](const Params& params, Inputs inputs) { return quantize_x(params, inputs, fp8_blocks(params)); }},
      {"mx_quant",
       [](const Params& params, Inputs inputs) {
         return quantize_x(params, inputs, {&narrow_format(params), &kE8m0, 1, 32});
       }},
      {"int8_quant",
       [](const Params& params, Inputs inputs) {
         return quantize_x(params, inputs, find_scheme("int8").activations);
       }},
      {"nvfp4_quant", nvfp4_quant},
      {"int8_expert_prepare", int8_expert_prepare},
      {"int4_group_quant", int4_group_quant},
      {"fnuz_normalize", fnuz_normalize},
      {"w13_requantize", w13_requantize},
      {"trtllm_fp8_scales", trtllm_fp8_scales},
      {"trtllm_nvfp4_scales", trtllm_nvfp4_scales},
      {"block_fp8_to_mxfp4", block_fp8_to_mxfp4},
  };
}

}  // namespace moecheck
