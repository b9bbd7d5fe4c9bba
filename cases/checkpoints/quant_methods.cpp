#include "cases/checkpoints/quant_methods.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>

#include "cases/checkpoints/quant_formats.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

void append_rules(QuantRules& rules, QuantRules more) { std::ranges::move(more, std::back_inserter(rules)); }

std::vector<std::string> list_entries(const Json& object, std::string_view key) {
  std::vector<std::string> entries;
  for (const Json& item : items(member(object, key), fmt::format("'{}'", key))) {
    const auto* entry = as<std::string>(item);
    if (entry == nullptr) refuse("'{}' must list names, not {}", key, printable(to_json_text(item)));
    entries.push_back(*entry);
  }
  return entries;
}

ModuleList module_list(const std::vector<std::string>& entries, ListSyntax syntax) {
  ModuleList list;
  for (const std::string& entry : entries) list.add(entry, syntax);
  return list;
}

// compressed-tensors also takes the names of classes, which start with a capital.
bool is_class_name(const std::string& entry) {
  return !entry.empty() && std::isupper(static_cast<unsigned char>(entry.front())) != 0;
}

QuantRules class_rules(const std::string& name, const LinearFormat& format) {
  if (name == "Linear") return {{.format = format}};
  if (name.ends_with("Experts") || name == "FusedMoE") return {{.format = format, .routed_only = true}};
  for (const char* word : {"Expert", "Moe", "MoE", "MLP", "Linear"}) {
    if (name.ends_with(word))
      refuse("it is unclear which of the experts' linears the class '{}' has", printable(name));
  }
  return {};
}

// Gives `format` to the modules that the lists under `keys` hold.
QuantRules listed_rules(const Json& config, std::initializer_list<const char*> keys, ListSyntax syntax,
                        const LinearFormat& format = {}) {
  QuantRules rules;
  for (const char* key : keys) {
    const std::vector<std::string> entries = list_entries(config, key);
    if (!entries.empty()) rules.push_back({module_list(entries, syntax), format});
    for (const std::string& entry : entries) {
      if (is_class_name(entry)) append_rules(rules, class_rules(entry, format));
    }
  }
  return rules;
}

QuantRules tied(QuantRules rules) {
  for (size_t i = 1; i < rules.size(); ++i) rules[i].ties_with_previous = true;
  return rules;
}

// A name goes before a regular expression, and that before a class. Within each kind, compressed-tensors
// takes targets in alphabetical order and vLLM in the file's, so they must not conflict.
template <typename ReadFormat>
QuantRules group_rules(const Json& config, const ReadFormat& read_format) {
  enum Kind : uint8_t { kName, kRegex, kExpertsClass, kLinearClass };
  std::array<QuantRules, 4> by_kind;
  const Json::object_t& groups = members(member(config, "config_groups"), "'config_groups'");
  for (const auto& [name, group] : groups) {
    const LinearFormat format = read_format(group);
    const bool untargeted = member(group, "targets").is_null();
    if (untargeted && groups.size() > 1) refuse("'{}' of 'config_groups' has no 'targets'", printable(name));
    std::array<std::vector<std::string>, 2> entries;
    for (const std::string& target :
         untargeted ? std::vector<std::string>{"Linear"} : list_entries(group, "targets")) {
      if (is_class_name(target)) {
        append_rules(by_kind[target == "Linear" ? kLinearClass : kExpertsClass], class_rules(target, format));
      } else {
        entries[target.starts_with("re:") ? kRegex : kName].push_back(target);
      }
    }
    for (const Kind kind : {kName, kRegex}) {
      if (!entries[kind].empty())
        by_kind[kind].push_back({module_list(entries[kind], ListSyntax::Exact), format});
    }
  }
  QuantRules rules;
  for (QuantRules& of_kind : by_kind) append_rules(rules, tied(std::move(of_kind)));
  return rules;
}

// ModelOpt's MIXED_PRECISION names each module, so the many entries become one rule for each format.
// As in vLLM, the experts that it leaves out have the format of those that it names.
QuantRules mixed_precision_rules(const Json& config) {
  const auto add = [](QuantRules& rules, const std::string& module, const LinearFormat& format) {
    auto rule = std::ranges::find(rules, format, &QuantRule::format);
    if (rule == rules.end()) rule = rules.insert(rule, {ModuleList{}, format});
    rule->modules->add(module, ListSyntax::Glob);
  };
  constexpr std::string_view kExperts = ".experts.";
  QuantRules named;
  QuantRules siblings;
  for (const auto& [module, layer] : members(member(config, "quantized_layers"), "'quantized_layers'")) {
    check_quant_keys(layer, "quant_algo,group_size");
    const LinearFormat format = modelopt_format(layer, {});
    add(named, module, format);
    if (const size_t at = module.find(kExperts); at != std::string::npos)
      add(siblings, module.substr(0, at + kExperts.size() - 1), format);
  }
  QuantRules rules = tied(std::move(named));
  append_rules(rules, tied(std::move(siblings)));
  return rules;
}

QuantRules modelopt_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  if (same_name(scalar_members(config).text("quant_algo"), "MIXED_PRECISION")) {
    if (member(config, "quantized_layers").is_null()) refuse("MIXED_PRECISION needs 'quantized_layers'");
    return mixed_precision_rules(config);
  }
  if (members(member(config, "config_groups"), "'config_groups'").empty())
    return {{.format = modelopt_format(config, {})}};
  return group_rules(config, [&](const Json& group) { return modelopt_format(config, group); });
}

// In DeepSeek-V4's releases the routed experts differ from the other linears, which have `others`.
LinearFormat routed_fp8_format(const Json& config, const ExpertDtype& outside, LinearFormat others) {
  const std::string dtype = scalar_members(config).text("expert_dtype", outside.stated);
  if (!outside.stated.empty() && !same_name(dtype, outside.stated))
    refuse("'expert_dtype' is given as both '{}' and '{}'", printable(outside.stated), printable(dtype));
  if (same_name(dtype, "fp4")) return {.scheme = "mxfp4_a8"};
  if (!dtype.empty() && !same_name(dtype, "fp8")) refuse_unsupported("expert_dtype", dtype, "fp4, fp8");
  others.may_be_fp4 = dtype.empty() && outside.usually_fp4;
  return others;
}

QuantRules fp8_rules(const Json& config, const ExpertDtype& expert_dtype) {
  const LinearFormat others = fp8_format(config);
  QuantRules rules{{.format = routed_fp8_format(config, expert_dtype, others), .routed_only = true},
                   {.format = others}};
  const Params keys = scalar_members(config);
  if (!keys.has("quant_algo") && !keys.has("moe_quant_algo")) {
    QuantRules ignored = listed_rules(config, {"ignore"}, ListSyntax::Transformers);
    append_rules(ignored, std::move(rules));
    return ignored;
  }
  // ModelOpt has quantized an FP8 checkpoint again. What it ignored keeps its old format, not 16 bits.
  QuantRules layered;
  const ModuleList untouched = module_list(list_entries(config, "ignore"), ListSyntax::Substring);
  for (QuantRule rule : rules) {
    rule.modules = untouched;
    layered.push_back(std::move(rule));
  }
  if (keys.has("quant_algo")) append_rules(layered, modelopt_rules(config, expert_dtype));
  if (keys.has("moe_quant_algo")) {
    const Json layer{{"quant_algo", member(config, "moe_quant_algo")},
                     {"group_size", member(config, "group_size")}};
    layered.push_back({.format = modelopt_format(layer, {}), .routed_only = true});
  }
  append_rules(layered, std::move(rules));
  return layered;
}

QuantRules mxfp8_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  return {{.format = mxfp8_format(config)}};
}

QuantRules mxfp4_rules(const Json& /*config*/, const ExpertDtype& /*expert_dtype*/) {
  return {{.format = {.scheme = "mxfp4_a16"}, .routed_only = true}};
}

// All but the routed experts are in block FP8.
QuantRules w4afp8_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  const Json& block = member(config, "weight_block_size");
  const Json others{{"weight_block_size", block.is_null() ? Json::array({128, 128}) : block}};
  return {{.format = w4afp8_format(config), .routed_only = true}, {.format = fp8_format(others)}};
}

QuantRules awq_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  return {{.format = awq_format(config)}};
}

// The keys of `dynamic` are regular expressions. "-:" leaves modules out, and the others change their format.
QuantRules gptq_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  QuantRules rules;
  for (const auto& [key, overrides] : members(member(config, "dynamic"), "'dynamic'")) {
    const bool left_out = key.starts_with("-:");
    const std::string regex = key.substr(left_out || key.starts_with("+:") ? 2 : 0);
    rules.push_back({module_list({"re:" + regex}, ListSyntax::Exact),
                     left_out ? LinearFormat{} : gptq_format(config, overrides)});
  }
  rules.push_back({.format = gptq_format(config, {})});
  return rules;
}

QuantRules compressed_tensors_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  if (const std::string sparse = scalar_members(member(config, "sparsity_config")).text("format", "dense");
      sparse != "dense")
    refuse_unsupported("sparsity_config format", sparse, "dense");
  const std::string format = scalar_members(config).text("format", "dense");
  if (format != "dense" && members(member(config, "config_groups"), "'config_groups'").empty())
    refuse("the compressed-tensors format '{}' needs 'config_groups'", printable(format));
  return group_rules(config, compressed_tensors_format);
}

QuantRules quark_rules(const Json& config, const ExpertDtype& /*expert_dtype*/) {
  // These end up in the stored weights. Others, such as rotations, add steps to the layer.
  constexpr auto kOffline = std::to_array<std::string_view>({"autosmoothquant", "awq", "gptq", "smooth"});
  const Json& algorithms = member(config, "algo_config");
  for (const Json& algorithm : as<Json::object_t>(algorithms) != nullptr
                                   ? Json::array_t(1, algorithms)
                                   : items(algorithms, "'algo_config'")) {
    const std::string name = scalar_members(algorithm).text("name");
    if (std::ranges::count(kOffline, name) == 0)
      refuse_unsupported("algo_config", name, "autosmoothquant, awq, gptq, smooth");
  }
  QuantRules rules;
  for (const auto& [glob, layer] : members(member(config, "layer_quant_config"), "'layer_quant_config'"))
    rules.push_back({module_list({glob}, ListSyntax::Glob), quark_format(layer)});
  for (const auto& [type, layer] :
       members(member(config, "layer_type_quant_config"), "'layer_type_quant_config'"))
    append_rules(rules, class_rules(type, quark_format(layer)));
  rules.push_back({.format = quark_format(member(config, "global_quant_config"))});
  return rules;
}

struct Method {
  std::string_view name;
  QuantRules (*rules)(const Json&, const ExpertDtype&);
  ListSyntax syntax;      // of its lists of modules that stay in 16 bits
  std::string_view keys;  // that are read, or that leave the experts' arithmetic alone
  std::string_view tool_keys;
};

constexpr std::string_view kKeysOfAllMethods =
    "quant_method,ignored_layers,modules_to_not_convert,ignore,exclude_modules,exclude,producer,version,"
    "kv_cache_scheme,kv_cache_quant_algo";

// How AWQ's and GPTQ's tools calibrated and packed the weights, which a layer's arithmetic does not depend
// on.
constexpr std::string_view kInt4ToolKeys =
    "act_group_aware,backend,batch_size,block_name_to_quantize,cache_block_outputs,checkpoint_format,damp_"
    "percent,"
    "dataset,exllama_config,format,lm_head,max_input_length,meta,model_file_base_name,model_name_or_path,"
    "model_seqlen,module_name_preceding_first_block,pack_dtype,pad_token_id,static_groups,tokenizer,"
    "true_sequential,use_cuda_fp16,use_exllama";

constexpr auto kMethods = std::to_array<Method>({
    {"fp8", fp8_rules, ListSyntax::Transformers,
     "fmt,scale_fmt,activation_scheme,weight_block_size,expert_dtype,quant_algo,moe_quant_algo,group_size,"
     "quantized_layers,config_groups"},
    {"mxfp4", mxfp4_rules, ListSyntax::Transformers, ""},
    {"mxfp8", mxfp8_rules, ListSyntax::Transformers, "fmt,scale_fmt,activation_scheme,weight_block_size"},
    {"compressed-tensors", compressed_tensors_rules, ListSyntax::Exact,
     "config_groups,format,quantization_status,global_compression_ratio,sparsity_config"},
    {"modelopt", modelopt_rules, ListSyntax::Substring,
     "quant_algo,group_size,quantized_layers,config_groups"},
    {"quark", quark_rules, ListSyntax::Glob,
     "global_quant_config,layer_quant_config,layer_type_quant_config,algo_config,export,quant_mode,"
     "kv_cache_quant_config,kv_cache_post_rope,softmax_quant_spec"},
    {"w4afp8", w4afp8_rules, ListSyntax::Transformers,
     "group_size,weight_block_size,fmt,activation_scheme,moe_activation_scheme,linear_activation_scheme"},
    {"awq", awq_rules, ListSyntax::Substring, "bits,group_size,zero_point,sym", kInt4ToolKeys},
    {"gptq", gptq_rules, ListSyntax::Transformers, "bits,group_size,sym,desc_act,dynamic", kInt4ToolKeys},
});

const Method& find_method(const Params& keys) {
  const bool by_modelopt = !keys.has("quant_method") && keys.has("quant_algo");
  const std::string name = by_modelopt ? "modelopt" : keys.text("quant_method");
  std::vector<std::string> names;
  for (const Method& method : kMethods) {
    if (same_name(method.name, name)) return method;
    names.emplace_back(method.name);
  }
  refuse_unsupported("quant_method", name, join(names, ", "));
}

}  // namespace

QuantRules read_quant_rules(const Json& config, const ExpertDtype& expert_dtype) {
  const Method& method = find_method(scalar_members(config));
  check_quant_keys(config, fmt::format("{},{},{}", kKeysOfAllMethods, method.keys, method.tool_keys));
  QuantRules rules = listed_rules(
      config, {"ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude"}, method.syntax);
  // What `ignore` means beside `fp8` depends on who wrote it, so fp8_rules() reads it.
  if (method.rules != fp8_rules) append_rules(rules, listed_rules(config, {"ignore"}, method.syntax));
  append_rules(rules, method.rules(config, expert_dtype));
  return rules;
}

}  // namespace moecheck
