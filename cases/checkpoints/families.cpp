#include "cases/checkpoints/families.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_families();

namespace {

constexpr EnumNames<FusedLayout, 4> kFusedLayoutNames{"fused",
                                                      {"plain", "transposed", "interleaved", "either"}};

std::vector<std::string> texts_of(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& item : items(list, "a list of names")) texts.push_back(item.get<std::string>());
  return texts;
}

KeyRule read_key_rule(const std::string& key, const Json& json) {
  KeyRule rule{.names = member(json, "names").is_null() ? std::vector{key} : texts_of(member(json, "names"))};
  if (const auto* word = as<std::string>(json)) {
    constexpr EnumNames<bool, 2> kIsIgnored{"use of a key", {"required", "ignored"}};
    if (kIsIgnored.parse(*word)) rule.use = KeyRule::Use::Ignored;
    return rule;
  }
  for (const auto& [name, value] : members(json, key)) {
    if (name == "names") continue;
    constexpr EnumNames<bool, 2> kIsFixed{"member of a key", {"default", "only"}};
    rule.use = kIsFixed.parse(name) ? KeyRule::Use::Fixed : KeyRule::Use::Defaulted;
    rule.value = value;
  }
  return rule;
}

// `family` with what `row` changes.
Family read_family(Family family, const Json& row) {
  const Params scalars = scalar_members(row);
  family.model_types = texts_of(member(row, "model_types"));
  for (const auto& [key, rule] : members(member(row, "keys"), "'keys'"))
    family.keys[key] = read_key_rule(key, rule);
  if (!member(row, "router").is_null())
    family.router = router_from_params(params_from_json(member(row, "router")));
  if (!member(row, "activation").is_null())
    family.activation = activation_from_params(params_from_json(member(row, "activation")));
  if (scalars.has("weight_on")) family.weight_on = kWeightOnNames.parse(scalars.text("weight_on"));
  if (scalars.has("fused")) family.fused = kFusedLayoutNames.parse(scalars.text("fused"));
  for (const auto& [name, field] : {std::pair{"router_bias", &Family::router_bias},
                                    {"expert_biases", &Family::expert_biases},
                                    {"shared_gate", &Family::shared_gate},
                                    {"usually_fp4", &Family::usually_fp4}}) {
    family.*field = scalars.flag(name, family.*field);
  }
  family.loaded_block = scalars.text("block", family.loaded_block);
  family.loaded_shared_module = scalars.text("shared_module", family.loaded_shared_module);
  for (const auto& [name, field] : {std::pair{"block", &Family::block},
                                    {"router_module", &Family::router_module},
                                    {"selection_bias", &Family::selection_bias},
                                    {"shared_module", &Family::shared_module},
                                    {"loaded_block", &Family::loaded_block},
                                    {"loaded_shared_module", &Family::loaded_shared_module}}) {
    family.*field = scalars.text(name, family.*field);
  }
  for (const auto& [name, field] : {std::pair{"prefixes", &Family::prefixes},
                                    {"projections", &Family::projections},
                                    {"fused_tensors", &Family::fused_tensors},
                                    {"shared_projections", &Family::shared_projections},
                                    {"unused_tensors", &Family::unused_tensors}}) {
    if (!member(row, name).is_null()) family.*field = texts_of(member(row, name));
  }
  return family;
}

const Family& find_among(const std::vector<Family>& families, std::string_view model_type) {
  std::vector<std::string> known;
  for (const Family& family : families) {
    for (const std::string& name : family.model_types) {
      if (same_name(name, model_type)) return family;
      known.push_back(name);
    }
  }
  std::ranges::sort(known);
  refuse("the model_type '{}' is not supported; a case line can give its layer's shapes (supported: {})",
         printable(model_type), join(known, ", "));
}

std::vector<Family> read_families() {
  const Json rows = parse_strict_json(embedded_families().at("families.json"), "families.json");
  std::vector<Family> families;
  for (const Json& row : items(rows, "families.json")) {
    const auto* like = as<std::string>(member(row, "like"));
    Family base;
    if (!families.empty()) base = like != nullptr ? find_among(families, *like) : families.front();
    families.push_back(read_family(std::move(base), row));
  }
  return families;
}

}  // namespace

const Family& find_family(std::string_view model_type) {
  static const std::vector<Family> families = read_families();
  return find_among(families, model_type);
}

}  // namespace moecheck
