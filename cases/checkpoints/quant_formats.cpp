#include "cases/checkpoints/quant_formats.h"

#include <algorithm>
#include <array>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/formats/scheme.h"

namespace moecheck {
namespace {

constexpr std::string_view kUnquantizedInputs = "16-bit activations";

template <typename Read>
LinearFormat or_unsupported(const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    return {.unsupported = error.what()};
  }
}

bool is_set(const Json& value) { return !value.empty() && value != false; }

// Refuses a `key` that is set to anything but the texts of `values`, a list with commas.
void check_choice(const Json& object, std::string_view key, std::string_view values) {
  if (!is_set(member(object, key))) return;
  const auto* text = as<std::string>(member(object, key));
  const auto is_it = [&](const std::string& value) { return same_name(value, *text); };
  if (text == nullptr || std::ranges::none_of(split_list(values), is_it))
    refuse_unsupported(key, text != nullptr ? *text : to_json_text(member(object, key)), values);
}

void check_block(const Json& block, std::string_view key, std::string_view only) {
  const Params sizes = params_from_json(Json::object({{key, block}}));
  if (sizes.text(key, "") != only) refuse_unsupported(key, to_json_text(block), fmt::format("[{}]", only));
}

LinearFormat int4_format(const Params& keys, std::string_view bits_key, bool zero_points) {
  constexpr int64_t kLargestGroup = 1 << 20;
  if (const int64_t bits = keys.integer(bits_key); bits != 4)
    refuse_unsupported(bits_key, std::to_string(bits), "4");
  const int64_t group = keys.integer("group_size");
  if (group < 2 || group > kLargestGroup || group % 2 != 0)
    refuse_unsupported("group_size", std::to_string(group), "positive even numbers");
  return {.scheme = "int4_a16", .group_size = group, .zero_points = zero_points};
}

// Says so where the scheme's activations cannot be scaled in the way that the configuration asks for.
LinearFormat with_scales(std::string_view scheme, bool is_static) {
  const Quantization activations = find_scheme(scheme).activations;
  LinearFormat format{.scheme = std::string(scheme),
                      .static_scales = is_static && activations.takes_static_scale()};
  if (is_static && activations.scaled() && !format.static_scales) format.other_activations = "static scales";
  if (!is_static && activations.global_scale) format.other_activations = "a dynamic global scale";
  return format;
}

// A scheme by its weights and activations, each as "TYPE GRANULARITY" in a producer's own words. The first
// row for some weights also stands for them beside activations that no row has.
struct Recipe {
  std::string_view weights;
  std::string_view activations;
  std::string_view scheme;
};

LinearFormat other_inputs(std::string_view scheme, const std::string& activations) {
  return {.scheme = std::string(scheme),
          .other_activations = activations.empty() ? std::string(kUnquantizedInputs)
                                                   : "activations in " + printable(activations)};
}

template <size_t Count>
LinearFormat find_recipe(const std::array<Recipe, Count>& recipes, const std::string& weights,
                         const std::string& activations, bool is_static) {
  const Recipe* first = nullptr;
  std::vector<std::string> known;
  for (const Recipe& recipe : recipes) {
    if (known.empty() || known.back() != recipe.weights) known.emplace_back(recipe.weights);
    if (!same_name(recipe.weights, weights)) continue;
    if (same_name(recipe.activations, activations)) return with_scales(recipe.scheme, is_static);
    if (first == nullptr) first = &recipe;
  }
  if (first == nullptr) refuse_unsupported("weight quantization", weights, join(known, ", "));
  return other_inputs(first->scheme, activations);
}

std::string compressed_tensors_words(const Json& side) {
  if (side.is_null()) return "";
  check_quant_keys(side,
                   "type,num_bits,strategy,group_size,block_structure,symmetric,dynamic,actorder,scale_dtype,"
                   "zp_dtype,observer,observer_kwargs");
  // These two change only the order of calibration. The others leave the groups' columns permuted.
  check_choice(side, "actorder", "weight, static");
  const Params keys = scalar_members(side);
  const std::string strategy = keys.text("strategy");
  if (strategy == "block") check_block(member(side, "block_structure"), "block_structure", "128,128");
  const std::string type = fmt::format("{}{}", keys.text("type"), keys.integer("num_bits"));
  // Older versions have no scale_dtype, and MXFP4 is their only format with exponents for scales.
  const std::string scale = keys.text("scale_dtype", type == "float4" ? "uint8" : "");
  const bool exponents = strategy == "group" && (scale.ends_with("uint8") || scale.ends_with("e8m0fnu"));
  return fmt::format("{}{} {}{}{}", keys.flag("symmetric", true) ? "" : "asymmetric ", type, strategy,
                     strategy.ends_with("group") ? std::to_string(keys.integer("group_size")) : "",
                     exponents ? " e8m0" : "");
}

std::string quark_words(const Json& side) {
  if (side.is_null()) return "";
  if (as<Json::array_t>(side) != nullptr) refuse("Quark's quantization in several stages is not supported");
  check_quant_keys(
      side,
      "dtype,qscheme,group_size,scale_format,is_dynamic,symmetric,ch_axis,observer_cls,round_method,"
      "scale_calculation_mode,scale_type,enable_buffer_reuse,max_input_numel");
  check_choice(side, "round_method", "half_even");
  const Params keys = scalar_members(side);
  std::string words = fmt::format("{}{} {}", keys.flag("symmetric", true) ? "" : "asymmetric ",
                                  keys.text("dtype"), keys.text("qscheme"));
  if (!words.ends_with("group")) return words;
  return fmt::format("{}{} {}", words, keys.integer("group_size"), keys.text("scale_format", "float"));
}

}  // namespace

void refuse_unsupported(std::string_view kind, std::string_view name, std::string_view supported) {
  refuse(
      "the {} '{}' is not supported (supported: {}); a 16-bit checkpoint of the model can be quantized with "
      "--scheme instead",
      kind, printable(name), supported);
}

void check_quant_keys(const Json& object, std::string_view known) {
  const std::vector<std::string> names = split_list(known);
  for (const auto& [key, value] : members(object, "a quantization's configuration")) {
    if (is_set(value) && std::ranges::count(names, key) == 0) {
      refuse("the quantization key '{}' is not understood, and may change the layer's arithmetic",
             printable(key));
    }
  }
}

LinearFormat fp8_format(const Json& config) {
  return or_unsupported([&] {
    check_choice(config, "fmt", "e4m3, float8_e4m3fn");
    check_choice(config, "scale_fmt", "float, ue8m0");
    constexpr EnumNames<bool, 2> kIsStatic{"activation_scheme", {"dynamic", "static"}};
    const bool is_static =
        kIsStatic.parse(printable(scalar_members(config).text("activation_scheme", "dynamic")));
    if (member(config, "weight_block_size").is_null()) return with_scales("fp8_tensor", is_static);
    check_block(member(config, "weight_block_size"), "weight_block_size", "128,128");
    return with_scales("fp8_block", is_static);
  });
}

LinearFormat mxfp8_format(const Json& config) {
  return or_unsupported([&] {
    check_choice(config, "fmt", "e4m3, float8_e4m3fn");
    check_choice(config, "scale_fmt", "ue8m0");
    check_choice(config, "activation_scheme", "dynamic");
    if (!member(config, "weight_block_size").is_null())
      check_block(member(config, "weight_block_size"), "weight_block_size", "1,32");
    return LinearFormat{.scheme = "mxfp8"};
  });
}

LinearFormat awq_format(const Json& config) {
  return or_unsupported([&] {
    const Params keys = scalar_members(config);
    LinearFormat format = int4_format(keys, "bits", keys.flag("zero_point", true));
    format.producer = Int4Producer::Awq;
    return format;
  });
}

LinearFormat gptq_format(const Json& config, const Json& overrides) {
  return or_unsupported([&] {
    check_quant_keys(overrides, "bits,group_size,sym,desc_act");
    Params keys = scalar_members(config);
    keys.merge(scalar_members(overrides));
    if (keys.flag("desc_act", false)) refuse_unsupported("desc_act", "true", "false");
    LinearFormat format = int4_format(keys, "bits", !keys.flag("sym", true));
    const bool second_version = same_name(keys.text("checkpoint_format", keys.text("format", "")), "gptq_v2");
    format.producer = second_version ? Int4Producer::GptqV2 : Int4Producer::Gptq;
    return format;
  });
}

LinearFormat modelopt_format(const Json& layer, const Json& group) {
  return or_unsupported([&] {
    struct Algorithm {
      std::string_view name;
      std::string_view scheme;
      bool weight_only = false;
    };
    constexpr auto kAlgorithms = std::to_array<Algorithm>({{"FP8", "fp8_tensor"},
                                                           {"FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"},
                                                           {"MXFP8", "mxfp8"},
                                                           {"NVFP4", "nvfp4"},
                                                           {"W4A16_NVFP4", "nvfp4", true}});
    const Params keys = scalar_members(layer);
    const std::string name = keys.text("quant_algo");
    const auto* algorithm =
        std::ranges::find_if(kAlgorithms, [&](const Algorithm& row) { return same_name(row.name, name); });
    if (algorithm == kAlgorithms.end())
      refuse_unsupported("ModelOpt quant_algo", name, "FP8, FP8_PER_CHANNEL_PER_TOKEN, MXFP8, NVFP4");
    const Scheme scheme = find_scheme(algorithm->scheme);
    const int64_t block = scheme.weights.block_cols;
    for (const Params& sized : {keys, scalar_members(member(group, "weights"))}) {
      if (scheme.weights.blocked() && sized.integer("group_size", block) != block)
        refuse_unsupported(name + " group_size", std::to_string(sized.integer("group_size")),
                           std::to_string(block));
    }
    const Json& inputs = member(group, "input_activations");
    // A group without activations makes vLLM run the weights alone, whatever the algorithm's name says.
    if (algorithm->weight_only || (!group.is_null() && inputs.is_null()))
      return other_inputs(scheme.name, "");
    const int64_t bits = scheme.activations.element->bits;
    if (const int64_t own = scalar_members(inputs).integer("num_bits", bits); own != bits)
      return other_inputs(scheme.name, fmt::format("{} bits", own));
    const auto* dynamic = as<bool>(member(inputs, "dynamic"));
    return with_scales(scheme.name,
                       scheme.activations.takes_static_scale() && (dynamic == nullptr || !*dynamic));
  });
}

LinearFormat compressed_tensors_format(const Json& group) {
  constexpr auto kRecipes = std::to_array<Recipe>({
      {"float8 tensor", "float8 tensor", "fp8_tensor"},
      {"float8 channel", "float8 token", "fp8_channel"},
      {"float8 block", "float8 group128", "fp8_block"},
      {"float8 group32 e8m0", "float8 group32 e8m0", "mxfp8"},
      {"int8 channel", "int8 token", "int8"},
      {"float4 tensor_group16", "float4 tensor_group16", "nvfp4"},
      {"float4 group32 e8m0", "float4 group32 e8m0", "mxfp4"},
      {"float4 group32 e8m0", "float8 group32 e8m0", "mxfp4_a8"},
      {"float4 group32 e8m0", "", "mxfp4_a16"},
  });
  return or_unsupported([&] {
    check_quant_keys(group, "targets,weights,input_activations,format");
    const Json& inputs = member(group, "input_activations");
    const std::string activations = compressed_tensors_words(inputs);
    const std::string weights = compressed_tensors_words(member(group, "weights"));
    if (weights.empty() && activations.empty()) return LinearFormat{};
    if (weights.empty()) refuse("no scheme has 16-bit weights with quantized 'input_activations'");
    if (const Params keys = scalar_members(member(group, "weights"));
        keys.text("type") == "int" && keys.text("strategy") == "group") {
      LinearFormat format = int4_format(keys, "num_bits", !keys.flag("symmetric", true));
      if (!activations.empty())
        format.other_activations = other_inputs(format.scheme, activations).other_activations;
      return format;
    }
    const auto* dynamic = as<bool>(member(inputs, "dynamic"));  // "local" keeps a static global scale
    return find_recipe(kRecipes, weights, activations, dynamic == nullptr || !*dynamic);
  });
}

LinearFormat quark_format(const Json& layer) {
  constexpr auto kRecipes = std::to_array<Recipe>({
      {"fp4 per_group32 e8m0", "fp4 per_group32 e8m0", "mxfp4"},
      {"fp4 per_group32 e8m0", "", "mxfp4_a16"},
      {"fp8_e4m3 per_tensor", "fp8_e4m3 per_tensor", "fp8_tensor"},
      {"fp8_e4m3 per_channel", "fp8_e4m3 per_channel", "fp8_channel"},
  });
  return or_unsupported([&] {
    check_quant_keys(layer, "weight,input_tensors,target_device");
    const Json& inputs = member(layer, "input_tensors");
    const std::string activations = quark_words(inputs);
    const std::string weights = quark_words(member(layer, "weight"));
    if (weights.empty() && activations.empty()) return LinearFormat{};
    if (weights.empty()) refuse("no scheme has 16-bit weights with quantized 'input_tensors'");
    return find_recipe(kRecipes, weights, activations, !scalar_members(inputs).flag("is_dynamic", true));
  });
}

}  // namespace moecheck
