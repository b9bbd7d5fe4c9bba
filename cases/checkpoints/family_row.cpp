#include "cases/checkpoints/family_row.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr std::string_view kRowMembers =
    "model_types,like,when,when_given,needs,keys,router,activation,weight_on,fused,router_bias,expert_biases,"
    "shared_gate,usually_fp4,prefixes,layer_list,block,experts_module,router_module,selection_bias,"
    "projections,fused_tensors,shared_module,shared_projections,latent_modules,unused_tensors,loaded_block,"
    "loaded_shared_module,shared_unclamped,expert_scale,router_norm,resaved";

// The keys whose values the reader takes. A value under any other key would be accepted and have no effect.
constexpr std::string_view kReadKeys =
    "hidden_size,moe_intermediate_size,num_experts,num_experts_per_tok,hidden_act,swiglu_alpha,swiglu_limit,"
    "swiglu_limits,swiglu_limits_shared,situ_alpha,situ_beta,topk_method,norm_topk_prob,"
    "routed_scaling_factor,n_group,topk_group,use_routing_bias,n_shared_experts,"
    "shared_expert_intermediate_size,shared_combination,latent_size,latent_norm,latent_eps,vocab_size,"
    "num_hidden_layers,num_hash_layers,first_k_dense_replace,moe_layer_freq,moe_layer_start_index,"
    "moe_layer_end_index,expert_layer_period,expert_layer_offset,decoder_sparse_step,mlp_only_layers,"
    "moe_layers,mlp_layer_types,hybrid_override_pattern,zero_experts,router_jitter,router_norm_eps";

constexpr EnumNames<FusedLayout, 6> kFusedLayoutNames{
    "fused", {"plain", "transposed", "interleaved", "either", "plain_interleaved", "flat"}};

void check_members(const Json& object, std::string_view what, std::string_view known) {
  const std::vector<std::string> names = split_list(known);
  for (const auto& [name, value] : members(object, what)) {
    if (std::ranges::count(names, name) == 0)
      refuse_unknown(fmt::format("member of {}", what), printable(name), names);
  }
}

KeyRule key_rule_of(const std::string& key, const Json& json) {
  KeyRule rule{.names = {key}};
  if (const auto* word = as<std::string>(json)) {
    constexpr EnumNames<bool, 2> kIsIgnored{"use of a key", {"required", "ignored"}};
    if (kIsIgnored.parse(printable(*word))) rule.use = KeyRule::Use::Ignored;
    return rule;
  }
  if (!json.is_object()) refuse(R"(it must be "required", "ignored" or an object in {{ }})");
  check_members(json, "a key", "names,default,only,per_layer");
  if (json.contains("names")) rule.names = names_in(json, "names");
  if (rule.names.empty()) refuse("'names' is empty");
  rule.per_layer = scalar_members(json).flag("per_layer", false);
  if (json.contains("only")) {
    if (json.contains("default")) refuse("it cannot have both 'only' and 'default'");
    if (items(member(json, "only"), "'only'").empty()) refuse("'only' is empty");
    rule.use = KeyRule::Use::Fixed;
    rule.value = member(json, "only");
  } else if (json.contains("default")) {
    rule.use = KeyRule::Use::Defaulted;
    rule.value = member(json, "default");
  }
  return rule;
}

KeyRule read_key_rule(const std::string& key, const Json& json) {
  static const std::vector<std::string> read_keys = split_list(kReadKeys);
  try {
    KeyRule rule = key_rule_of(key, json);
    const bool is_read = std::ranges::count(read_keys, key) > 0;
    if (is_read && rule.use == KeyRule::Use::Ignored)
      refuse("the layer depends on it, so it cannot be ignored");
    if (!is_read && rule.use != KeyRule::Use::Ignored && rule.use != KeyRule::Use::Fixed) {
      refuse(R"(its value would not be read; make it "ignored", give it "only", or put it in the "names" of )"
             "one of these: {}",
             join(read_keys, ", "));
    }
    return rule;
  } catch (const InputError& error) {
    refuse("the key '{}': {}", printable(key), error.what());
  }
}

// Sets `field` if the row has the member `name`.
template <typename Value>
void take_member(const Json& row, std::string_view name, std::string_view wanted, Value& field) {
  if (!row.contains(name)) return;
  const auto* value = as<Value>(member(row, name));
  if (value == nullptr)
    refuse("'{}' must be {}, not {}", name, wanted, printable(to_json_text(member(row, name)), 40));
  field = *value;
}

template <typename Enum, size_t Count>
void take_choice(const Json& row, const EnumNames<Enum, Count>& names, Enum& field) {
  std::string word = names.name(field);
  take_member(row, names.kind, "a string", word);
  field = names.parse(printable(word));
}

void apply_arithmetic(Family& family, const Json& row) {
  if (row.contains("router")) {
    check_members(member(row, "router"), "'router'", "score,post,eps,group_score,mask");
    if (member(member(row, "router"), "score").is_null()) refuse("'router' has no 'score'");
    family.router = router_from_params(params_from_json(member(row, "router")));
  }
  if (row.contains("activation")) {
    check_members(member(row, "activation"), "'activation'", "gated,beta");
    family.activation = activation_from_params(params_from_json(member(row, "activation")));
  }
  take_choice(row, kWeightOnNames, family.weight_on);
  for (const auto& [name, field] : {std::pair{"router_bias", &Family::router_bias},
                                    {"expert_biases", &Family::expert_biases},
                                    {"shared_gate", &Family::shared_gate},
                                    {"shared_unclamped", &Family::shared_unclamped},
                                    {"usually_fp4", &Family::usually_fp4}}) {
    take_member(row, name, "true or false", family.*field);
  }
}

void apply_tensor_names(Family& family, const Json& row) {
  take_choice(row, kFusedLayoutNames, family.fused);
  take_member(row, "block", "a string", family.loaded_block);
  take_member(row, "shared_module", "a string", family.loaded_shared_module);
  for (const auto& [name, field] : {std::pair{"layer_list", &Family::layer_list},
                                    {"block", &Family::block},
                                    {"experts_module", &Family::experts_module},
                                    {"router_module", &Family::router_module},
                                    {"selection_bias", &Family::selection_bias},
                                    {"expert_scale", &Family::expert_scale},
                                    {"router_norm", &Family::router_norm},
                                    {"shared_module", &Family::shared_module},
                                    {"loaded_block", &Family::loaded_block},
                                    {"loaded_shared_module", &Family::loaded_shared_module}}) {
    take_member(row, name, "a string", family.*field);
  }
  for (const auto& [name, field] : {std::pair{"prefixes", &Family::prefixes},
                                    {"projections", &Family::projections},
                                    {"fused_tensors", &Family::fused_tensors},
                                    {"shared_projections", &Family::shared_projections},
                                    {"latent_modules", &Family::latent_modules},
                                    {"unused_tensors", &Family::unused_tensors}}) {
    if (row.contains(name)) family.*field = names_in(row, name);
  }
  if (family.prefixes.empty()) refuse(R"('prefixes' is empty; [""] stands for no prefix)");
  if (family.projections.size() != 3 || family.shared_projections.size() != 3)
    refuse("'projections' and 'shared_projections' must each have three names: gate, up and down");
  if (family.fused_tensors.size() != 2 && family.fused_tensors.size() != 3)
    refuse("'fused_tensors' must have two names, or three if gate and up are stored apart");
  if (family.latent_modules.size() != 3) refuse("'latent_modules' must have three names: down, up and norm");
}

}  // namespace

void check_row_members(const Json& row) { check_members(row, "a family", kRowMembers); }

Family apply_row(Family family, const Json& row) {
  take_member(row, "needs", "a string", family.needs);
  for (const auto& [key, rule] : members(member(row, "keys"), "'keys'"))
    family.keys[key] = read_key_rule(key, rule);
  apply_arithmetic(family, row);
  apply_tensor_names(family, row);
  if (row.contains("resaved")) {
    family.resaved = member(row, "resaved");
    check_members(family.resaved, "'resaved'",
                  "block,router_module,selection_bias,fused_tensors,shared_module,shared_projections");
    as_resaved(family);  // for its refusals
  }
  return family;
}

Family as_resaved(Family family) {
  apply_tensor_names(family, family.resaved);
  return family;
}

std::vector<std::string> names_in(const Json& row, std::string_view name) {
  std::vector<std::string> names;
  for (const Json& item : items(member(row, name), fmt::format("'{}'", name))) {
    if (!item.is_string()) refuse("'{}' must list strings, not {}", name, printable(to_json_text(item), 40));
    names.push_back(item.get<std::string>());
    if (std::ranges::any_of(names.back(), [](unsigned char letter) { return letter <= ' '; }))
      refuse("'{}' has a space or a control character in {}", name, printable(to_json_text(item), 40));
  }
  return names;
}

}  // namespace moecheck
