#include "cases/checkpoints/quant_formats.h"

#include <algorithm>
#include <array>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/formats/scheme.h"

namespace moecheck {
namespace {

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

int64_t checked_group(int64_t group) {
  constexpr int64_t kLargestGroup = 1 << 20;
  if (group < 2 || group > kLargestGroup || group % 2 != 0)
    refuse_unsupported("group_size", std::to_string(group), "positive even numbers");
  return group;
}

int64_t square_block(const Json& block, std::string_view key) {
  const Json::array_t& sizes = items(block, key);
  if (sizes.size() != 2 || sizes[0] != sizes[1] || !sizes[0].is_number())
    refuse_unsupported(key, to_json_text(block), "square blocks, such as [128,128]");
  return checked_group(params_from_json(Json::object({{key, sizes[0]}})).integer(key));
}

// One side of a linear, as a part of a scheme's name.
struct Side {
  std::string_view format;
  int64_t group = 0;  // where the format leaves a choice
};
constexpr Side kWideSide{"a16"};

LinearFormat with_other_activations(const Side& weights, std::string words) {
  return {.scheme = std::string(find_scheme(fmt::format("{}_a16", weights.format)).name),
          .group_size = weights.group,
          .other_activations = std::move(words)};
}

// Says so where the activations cannot be grouped or scaled in the way that the configuration asks for.
LinearFormat paired(const Side& weights, const Side& activations, bool is_static) {
  const int64_t group = weights.group != 0 ? weights.group : activations.group;
  if (activations.group != 0 && activations.group != group)
    return with_other_activations(weights,
                                  fmt::format("activations in other groups, of {}", activations.group));
  const Scheme scheme =
      find_scheme(fmt::format("{}_{}", weights.format, activations.format), {.group_size = group});
  LinearFormat format{.scheme = std::string(scheme.name),
                      .group_size = group,
                      .static_scales = is_static && scheme.activations.takes_static_scale()};
  if (is_static && scheme.activations.scaled() && !format.static_scales)
    format.other_activations = "static scales";
  if (!is_static && scheme.activations.global_scale) format.other_activations = "a dynamic global scale";
  return format;
}

LinearFormat in_scheme(std::string_view name, bool is_static, int64_t group = 0) {
  const Scheme scheme = find_scheme(name);
  return paired({weight_format_name(scheme), group}, {activation_format_name(scheme)}, is_static);
}

// Integers in groups. A group of -1 is a whole row.
Side integer_weights(const Params& keys, std::string_view bits_key, bool zero_points) {
  const int64_t bits = keys.integer(bits_key);
  if (bits != 4 && bits != 8) refuse_unsupported(bits_key, std::to_string(bits), "4, 8");
  if (bits == 8 && zero_points) refuse("8-bit weights with zero points are not supported");
  if (bits == 8 && keys.integer("group_size") == -1) return {"int8"};
  return {bits == 4 ? "int4" : "int8_group", checked_group(keys.integer("group_size"))};
}

// A side as "TYPE GRANULARITY" in a producer's own words, and its format as weights and as activations.
struct Wording {
  std::string_view words;
  std::string_view weights;
  std::string_view activations;
};

Side weights_called(std::span<const Wording> wordings, const std::string& words) {
  std::vector<std::string> known;
  for (const Wording& wording : wordings) {
    if (wording.weights.empty()) continue;
    if (same_name(wording.words, words)) return {wording.weights};
    known.emplace_back(wording.words);
  }
  refuse_unsupported("weight quantization", words, join(known, ", "));
}

LinearFormat with_activations_called(std::span<const Wording> wordings, const Side& weights,
                                     const std::string& words, bool is_static) {
  if (words.empty()) return paired(weights, kWideSide, false);
  for (const Wording& wording : wordings) {
    if (!wording.activations.empty() && same_name(wording.words, words))
      return paired(weights, {wording.activations}, is_static);
  }
  return with_other_activations(weights, "activations in " + printable(words));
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
    if (member(config, "weight_block_size").is_null()) return in_scheme("fp8_tensor", is_static);
    return in_scheme("fp8_block", is_static,
                     square_block(member(config, "weight_block_size"), "weight_block_size"));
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
    if (const int64_t bits = keys.integer("bits"); bits != 4)
      refuse_unsupported("bits", std::to_string(bits), "4");
    LinearFormat format = paired(integer_weights(keys, "bits", false), kWideSide, false);
    format.zero_points = keys.flag("zero_point", true);
    format.packer = Packer::Awq;
    return format;
  });
}

LinearFormat gptq_format(const Json& config, const Json& overrides) {
  return or_unsupported([&] {
    check_quant_keys(overrides, "bits,group_size,sym,desc_act");
    Params keys = scalar_members(config);
    keys.merge(scalar_members(overrides));
    if (keys.flag("desc_act", false)) refuse_unsupported("desc_act", "true", "false");
    const bool zero_points = !keys.flag("sym", true);
    LinearFormat format = paired(integer_weights(keys, "bits", zero_points), kWideSide, false);
    format.zero_points = zero_points;
    const bool second_version = same_name(keys.text("checkpoint_format", keys.text("format", "")), "gptq_v2");
    format.packer = second_version ? Packer::GptqV2 : Packer::Gptq;
    return format;
  });
}

LinearFormat w4afp8_format(const Json& config) {
  return or_unsupported([&] {
    constexpr int64_t kUsualGroup = 128;
    const int64_t group = checked_group(scalar_members(config).integer("group_size", kUsualGroup));
    LinearFormat format = in_scheme("int4_a8", false, group);
    format.packer = Packer::W4afp8;
    return format;
  });
}

LinearFormat modelopt_format(const Json& layer, const Json& group) {
  return or_unsupported([&] {
    struct Algorithm {
      std::string_view name;
      std::string_view scheme;
    };
    constexpr auto kAlgorithms = std::to_array<Algorithm>({{"FP8", "fp8_tensor"},
                                                           {"FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel"},
                                                           {"MXFP8", "mxfp8"},
                                                           {"NVFP4", "nvfp4"},
                                                           {"W4A16_NVFP4", "nvfp4_a16"}});
    const Params keys = scalar_members(layer);
    const std::string name = keys.text("quant_algo");
    const auto* algorithm =
        std::ranges::find_if(kAlgorithms, [&](const Algorithm& row) { return same_name(row.name, name); });
    if (algorithm == kAlgorithms.end())
      refuse_unsupported("ModelOpt quant_algo", name,
                         "FP8, FP8_PER_CHANNEL_PER_TOKEN, MXFP8, NVFP4, W4A16_NVFP4");
    const Scheme scheme = find_scheme(algorithm->scheme);
    const int64_t block = scheme.weights.block_cols;
    for (const Params& sized : {keys, scalar_members(member(group, "weights"))}) {
      if (scheme.weights.blocked() && sized.integer("group_size", block) != block)
        refuse_unsupported(name + " group_size", std::to_string(sized.integer("group_size")),
                           std::to_string(block));
    }
    const Json& inputs = member(group, "input_activations");
    // A group without activations makes vLLM run the weights alone, whatever the algorithm's name says.
    const Side weights{weight_format_name(scheme)};
    if (!scheme.activations.scaled() || (!group.is_null() && inputs.is_null()))
      return paired(weights, kWideSide, false);
    const int64_t bits = scheme.activations.element->bits;
    if (const int64_t own = scalar_members(inputs).integer("num_bits", bits); own != bits)
      return with_other_activations(weights, fmt::format("activations in {} bits", own));
    const auto* dynamic = as<bool>(member(inputs, "dynamic"));
    return in_scheme(scheme.name,
                     scheme.activations.takes_static_scale() && (dynamic == nullptr || !*dynamic));
  });
}

LinearFormat compressed_tensors_format(const Json& group) {
  constexpr auto kWordings = std::to_array<Wording>({
      {"float8 tensor", "fp8_tensor", "fp8_tensor"},
      {"float8 channel", "fp8_channel", ""},
      {"float8 token", "", "fp8_token"},
      {"float8 block", "fp8_block", ""},
      {"float8 group32 e8m0", "mxfp8", "mxfp8"},
      {"int8 channel", "int8", ""},
      {"int8 token", "", "int8"},
      {"float4 tensor_group16", "nvfp4", "nvfp4"},
      {"float4 group32 e8m0", "mxfp4", "mxfp4"},
  });
  return or_unsupported([&] {
    check_quant_keys(group, "targets,weights,input_activations,format");
    const Json& inputs = member(group, "input_activations");
    const std::string activations = compressed_tensors_words(inputs);
    const std::string weights = compressed_tensors_words(member(group, "weights"));
    if (weights.empty() && activations.empty()) return LinearFormat{};
    if (weights.empty()) refuse("no scheme has 16-bit weights with quantized 'input_activations'");
    const Params keys = scalar_members(member(group, "weights"));
    const bool integer_groups = keys.text("type") == "int" && keys.text("strategy") == "group";
    const bool zero_points = integer_groups && !keys.flag("symmetric", true);
    Side side =
        integer_groups ? integer_weights(keys, "num_bits", zero_points) : weights_called(kWordings, weights);
    if (keys.text("strategy") == "block")
      side.group = square_block(member(member(group, "weights"), "block_structure"), "block_structure");
    const auto* dynamic = as<bool>(member(inputs, "dynamic"));  // "local" keeps a static global scale
    const bool is_static = dynamic == nullptr || !*dynamic;
    const int64_t input_group = scalar_members(inputs).integer("group_size", 0);
    LinearFormat format = activations == fmt::format("float8 group{}", input_group)
                              ? paired(side, {"fp8_block", checked_group(input_group)}, is_static)
                              : with_activations_called(kWordings, side, activations, is_static);
    format.zero_points = zero_points;
    return format;
  });
}

LinearFormat quark_format(const Json& layer) {
  constexpr auto kWordings = std::to_array<Wording>({
      {"fp4 per_group32 e8m0", "mxfp4", "mxfp4"},
      {"fp8_e4m3 per_group32 e8m0", "mxfp8", "mxfp8"},
      {"fp8_e4m3 per_tensor", "fp8_tensor", "fp8_tensor"},
      {"fp8_e4m3 per_channel", "fp8_channel", "fp8_token"},
      {"int8 per_channel", "int8", "int8"},
  });
  return or_unsupported([&] {
    check_quant_keys(layer, "weight,input_tensors,target_device");
    const Json& inputs = member(layer, "input_tensors");
    const std::string activations = quark_words(inputs);
    const std::string weights = quark_words(member(layer, "weight"));
    if (weights.empty() && activations.empty()) return LinearFormat{};
    if (weights.empty()) refuse("no scheme has 16-bit weights with quantized 'input_tensors'");
    return with_activations_called(kWordings, weights_called(kWordings, weights), activations,
                                   !scalar_members(inputs).flag("is_dynamic", true));
  });
}

}  // namespace moecheck
