#include "cases/checkpoints/quant_config.h"

#include <fnmatch.h>
#include <regex.h>

#include <algorithm>
#include <array>

#include "cases/files/about_file.h"
#include "cases/files/text_encoding.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

using Schemes = std::vector<DeclaredScheme>;

constexpr std::string_view kUnquantizedInputs = "16-bit activations";

[[noreturn]] void refuse_unsupported(std::string_view kind, std::string_view name,
                                     std::string_view supported) {
  refuse(
      "the {} '{}' is not supported (supported: {}); a 16-bit checkpoint of the model can be quantized with "
      "--scheme instead",
      kind, printable(name), supported);
}

template <typename Table>
const auto& find_supported(const Table& table, std::string_view name, std::string_view kind) {
  std::vector<std::string> names;
  for (const auto& row : table) {
    if (same_name(row.name, name)) return row;
    names.emplace_back(row.name);
  }
  refuse_unsupported(kind, name, join(names, ", "));
}

void check_block(const Json& block, std::string_view key) {
  const Params sizes = params_from_json({Json::Object{{std::string(key), block}}});
  if (sizes.text(key, "") != "128,128") refuse_unsupported(key, to_json_text(block), "[128,128]");
}

Schemes modelopt_schemes(const Json& config) {
  struct Algorithm {
    std::string_view name;
    std::string_view scheme;
  };
  constexpr std::array<Algorithm, 2> kAlgorithms{{{"FP8", "fp8_tensor"}, {"NVFP4", "nvfp4"}}};
  const std::string name = scalar_members(config).text("quant_algo");
  if (!same_name(name, "MIXED_PRECISION")) {
    return {{std::string(find_supported(kAlgorithms, name, "ModelOpt quant_algo").scheme), true}};
  }
  Schemes schemes;
  for (const auto& [module, layer] : config["quantized_layers"].members("'quantized_layers'")) {
    if (module.find("experts") == std::string::npos) continue;
    const bool routed = module.find("shared") == std::string::npos;
    const Schemes own = modelopt_schemes(layer);
    schemes.insert(routed ? schemes.begin() : schemes.end(), own.begin(), own.end());
  }
  return schemes;
}

Schemes fp8_schemes(const Json& config) {
  const Params keys = scalar_members(config);
  if (!same_name(keys.text("fmt", "e4m3"), "e4m3")) refuse_unsupported("FP8 fmt", keys.text("fmt"), "e4m3");
  constexpr EnumNames<bool, 2> kIsStatic{"activation_scheme", {"dynamic", "static"}};
  const bool is_static = kIsStatic.parse(printable(keys.text("activation_scheme", "dynamic")));
  if (config["weight_block_size"].is_null()) return {{"fp8_tensor", is_static}};
  check_block(config["weight_block_size"], "weight_block_size");
  return {{"fp8_block", is_static, is_static ? "static scales" : ""}};
}

Schemes mxfp4_schemes(const Json& /*config*/) { return {{"mxfp4_a16"}}; }

// A scheme by its weights and activations, each as "TYPE GRANULARITY" in a producer's own words. The first
// row for some weights also stands for them beside activations that no row has.
struct Recipe {
  std::string_view weights;
  std::string_view activations;
  std::string_view scheme;
};

template <size_t Count>
DeclaredScheme find_recipe(const std::array<Recipe, Count>& recipes, const std::string& weights,
                           const std::string& activations, bool is_static) {
  const Recipe* first = nullptr;
  std::vector<std::string> known;
  for (const Recipe& recipe : recipes) {
    if (known.empty() || known.back() != recipe.weights) known.emplace_back(recipe.weights);
    if (!same_name(recipe.weights, weights)) continue;
    if (same_name(recipe.activations, activations)) return {std::string(recipe.scheme), is_static};
    if (first == nullptr) first = &recipe;
  }
  if (first == nullptr) refuse_unsupported("weight quantization", weights, join(known, ", "));
  return {std::string(first->scheme), false,
          activations.empty() ? std::string(kUnquantizedInputs) : "activations in " + printable(activations)};
}

std::string compressed_tensors_words(const Json& side) {
  if (side.is_null()) return "";
  const Params keys = scalar_members(side);
  const std::string strategy = keys.text("strategy");
  if (strategy == "block") check_block(side["block_structure"], "block_structure");
  return fmt::format("{}{}{} {}{}", keys.flag("symmetric", true) ? "" : "asymmetric ", keys.text("type"),
                     keys.integer("num_bits"), strategy,
                     strategy.ends_with("group") ? std::to_string(keys.integer("group_size")) : "");
}

Schemes compressed_tensors_schemes(const Json& config) {
  constexpr auto kRecipes = std::to_array<Recipe>({
      {"float8 tensor", "float8 tensor", "fp8_tensor"},
      {"float8 channel", "float8 token", "fp8_channel"},
      {"float8 block", "float8 group128", "fp8_block"},
      {"int8 channel", "int8 token", "int8"},
      {"float4 tensor_group16", "float4 tensor_group16", "nvfp4"},
  });
  if (const std::string format = scalar_members(config).text("format", "");
      same_name(format, "pack-quantized")) {
    refuse_unsupported("compressed-tensors format", format,
                       "float-quantized, int-quantized, nvfp4-pack-quantized");
  }
  Schemes schemes;
  for (const auto& [name, group] : config["config_groups"].members("'config_groups'")) {
    if (group["weights"].is_null()) continue;
    const Json& inputs = group["input_activations"];
    const auto* dynamic = inputs["dynamic"].as<bool>();  // "local" keeps a static global scale
    schemes.push_back(find_recipe(kRecipes, compressed_tensors_words(group["weights"]),
                                  compressed_tensors_words(inputs), dynamic == nullptr || !*dynamic));
  }
  return schemes;
}

std::string quark_words(const Json& side) {
  if (side.is_null()) return "";
  const Params keys = scalar_members(side);
  std::string words = keys.text("dtype") + " " + keys.text("qscheme");
  if (!words.ends_with("group")) return words;
  return fmt::format("{}{} {}", words, keys.integer("group_size"), keys.text("scale_format", "float"));
}

Schemes quark_schemes(const Json& config) {
  constexpr auto kRecipes = std::to_array<Recipe>({
      {"fp4 per_group32 e8m0", "fp4 per_group32 e8m0", "mxfp4"},
      {"fp4 per_group32 e8m0", "", "mxfp4_a16"},
      {"fp8_e4m3 per_tensor", "fp8_e4m3 per_tensor", "fp8_tensor"},
      {"fp8_e4m3 per_channel", "fp8_e4m3 per_channel", "fp8_channel"},
  });
  Schemes schemes;
  const auto add = [&](const Json& layer) {
    if (layer["weight"].is_null()) return;
    const Json& inputs = layer["input_tensors"];
    schemes.push_back(find_recipe(kRecipes, quark_words(layer["weight"]), quark_words(inputs),
                                  !scalar_members(inputs).flag("is_dynamic", true)));
  };
  // In order of precedence. Globs for attention do not concern an MoE layer.
  for (const auto& [glob, layer] : config["layer_quant_config"].members("'layer_quant_config'")) {
    if (glob.find("attn") == std::string::npos && glob.find("lm_head") == std::string::npos) add(layer);
  }
  add(config["layer_type_quant_config"]["Linear"]);
  add(config["global_quant_config"]);
  return schemes;
}

struct Method {
  std::string_view name;
  Schemes (*schemes)(const Json&);
};
constexpr auto kMethods = std::to_array<Method>({{"fp8", fp8_schemes},
                                                 {"mxfp4", mxfp4_schemes},
                                                 {"compressed-tensors", compressed_tensors_schemes},
                                                 {"modelopt", modelopt_schemes},
                                                 {"quark", quark_schemes}});

QuantConfig read_method(const Json& config, std::string_view method) {
  QuantConfig result{.schemes = find_supported(kMethods, method, "quant_method").schemes(config)};
  for (const char* key :
       {"ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules", "exclude"}) {
    for (const Json& item : config[key].items(key)) {
      if (const auto* name = item.as<std::string>()) result.excluded.push_back(*name);
    }
  }
  return result;
}

bool matches_regex_from_start(const std::string& pattern, const std::string& text) {
  // Counted repeats can make regcomp() build an automaton of any size.
  constexpr size_t kLongestPattern = 500;
  if (pattern.size() > kLongestPattern || pattern.find('{') != std::string::npos) return false;
  regex_t regex;
  if (::regcomp(&regex, ("^(" + pattern + ")").c_str(), REG_EXTENDED | REG_NOSUB) != 0) return false;
  const bool matches = ::regexec(&regex, text.c_str(), 0, nullptr, 0) == 0;
  ::regfree(&regex);
  return matches;
}

}  // namespace

bool QuantConfig::excludes(const std::string& module) const {
  return std::ranges::any_of(excluded, [&](const std::string& pattern) {
    if (pattern.starts_with("re:")) return matches_regex_from_start(pattern.substr(3), module);
    // A name also covers the modules under it.
    return ::fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
           ::fnmatch((pattern + ".*").c_str(), module.c_str(), 0) == 0;
  });
}

QuantConfig read_quant_config(const Json& config, const Json& text, const std::filesystem::path& folder) {
  const Json& stated = (text["quantization_config"].is_null() ? config : text)["quantization_config"];
  if (stated.members("'quantization_config'").empty()) {
    const std::filesystem::path path = folder / "hf_quant_config.json";
    std::error_code error;
    if (!std::filesystem::exists(std::filesystem::symlink_status(path, error))) return {};
    return about_file(path, [&] { return read_method(read_json_file(path)["quantization"], "modelopt"); });
  }
  Params keys = scalar_members(text);
  keys.merge(scalar_members(stated));
  const bool by_modelopt = !keys.has("quant_method") && keys.has("quant_algo");
  QuantConfig result = read_method(stated, by_modelopt ? "modelopt" : keys.text("quant_method"));
  // DeepSeek-V4's routed experts differ from its other linears.
  if (same_name(keys.text("expert_dtype", ""), "fp4"))
    result.schemes.insert(result.schemes.begin(), {"mxfp4_a8"});
  if (same_name(keys.text("moe_quant_algo", ""), "NVFP4"))
    result.schemes.insert(result.schemes.begin(), {"nvfp4", true});
  return result;
}

}  // namespace moecheck
