#include "cases/checkpoints/config_keys.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

std::optional<double> as_number(const Json& json) {
  if (const auto* flag = as<bool>(json)) return *flag ? 1 : 0;
  if (json.is_number()) return json.get<double>();
  return {};
}

std::string shown_value(const Json& json) { return printable(to_json_text(json), 40); }

// A config.json has any number of keys about attention and other parts, so not every unknown key can be
// refused. These lists decide by the words of a key's name.
constexpr std::string_view kMoeWords =
    "moe expert experts router routers routed routing route swiglu geglu glu situ";
constexpr std::string_view kFeedForwardWords =
    "act activation bias clamp clip compression dense ffn gate gated gating hash intermediate latent "
    "layerwise limit "
    "limits mlp quant quantization quantize renormalize score scoring share shared sparse sparsity topk";
// Training, and other networks beside the language model. These excuse any word.
constexpr std::string_view kOtherNetworkWords =
    "audio aux draft dropout dspark engram image img jitter loss mm mtp nextn projector video vision visual";
// Other parts of a decoder layer. These excuse only a word of kFeedForwardWords.
constexpr std::string_view kOtherPartWords =
    "attention attn candidate conv embedding embeddings head index indexer kda kv mamba mla output qk qkv "
    "rope sink time";
// These replace keys for single layers.
constexpr std::string_view kPerLayerKeys = "per_layer_config block_configs";

bool is_one_of(const std::string& word, std::string_view list) {
  return std::ranges::count(split_list(list, ' '), word) > 0;
}

bool may_concern_the_layer(std::string key) {
  for (char& letter : key) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const std::vector<std::string> words = split_list(key, '_');
  const auto has_word_of = [&](std::string_view list) {
    return std::ranges::any_of(words, [&](const std::string& word) { return is_one_of(word, list); });
  };
  if (is_one_of(key, kPerLayerKeys)) return true;
  return !has_word_of(kOtherNetworkWords) &&
         (has_word_of(kMoeWords) || (has_word_of(kFeedForwardWords) && !has_word_of(kOtherPartWords)));
}

const KeyRule* rule_named(const Family& family, const std::string& name) {
  for (const auto& [key, rule] : family.keys) {
    if (std::ranges::count(rule.names, name) > 0) return &rule;
  }
  return nullptr;
}

// Whether the family reads keys inside the object `name`.
bool is_section(const Family& family, const std::string& name) {
  return std::ranges::any_of(family.keys, [&](const auto& key) {
    return std::ranges::any_of(key.second.names,
                               [&](const std::string& one) { return one.starts_with(name + "."); });
  });
}

[[noreturn]] void refuse_unknown_key(const std::string& name) {
  refuse("the key '{}' is not understood for this model_type, and may change the layer's arithmetic",
         printable(name));
}

// A section is about the MoE layer alone, so every key in it must be known.
void check_section(const Json& section, const std::string& section_name, const Family& family) {
  for (const auto& [key, value] : members(section, fmt::format("'{}'", section_name))) {
    const std::string name = fmt::format("{}.{}", section_name, key);
    if (is_section(family, name)) {
      check_section(value, name, family);
    } else if (!value.empty() && rule_named(family, name) == nullptr) {
      refuse_unknown_key(name);
    }
  }
}

// Whether 'per_layer_config' replaces only keys of other parts, such as attention's. "skip" removes parts.
bool leaves_every_layer_alone(const Json& per_layer_config, const Family& family) {
  for (const auto& [layer, replaced] : members(per_layer_config, "'per_layer_config'")) {
    for (const auto& [name, value] : members(replaced, "an entry of 'per_layer_config'")) {
      if (name == "skip" || may_concern_the_layer(name) || rule_named(family, name) != nullptr) return false;
    }
  }
  return true;
}

Json value_for_all_layers(const Json& value, const std::string& name) {
  if (!value.is_array() || value.empty()) return value;
  for (const Json& entry : value) {
    if (!same_value(entry, value.front()))
      refuse("'{}' differs between layers, which is not supported", name);
  }
  return value.front();
}

}  // namespace

const Json* find_key(const Json& config, std::string_view name) {
  const size_t dot = name.find('.');
  const auto found = config.find(name.substr(0, dot));
  if (found == config.end()) return nullptr;
  return dot == std::string_view::npos ? &*found : find_key(*found, name.substr(dot + 1));
}

bool same_value(const Json& a, const Json& b) {
  if (as_number(a) || as_number(b)) return as_number(a) == as_number(b);
  return same_name(to_json_text(a), to_json_text(b));
}

ConfigKeys::ConfigKeys(const Json& json, const Family& family) {
  for (const auto& [key, rule] : family.keys) {
    Setting setting{
        .name = rule.names.front(), .value = rule.value, .fixed = rule.use == KeyRule::Use::Fixed};
    for (const std::string& name : rule.names) {
      const Json* found = find_key(json, name);
      if (found == nullptr) continue;
      const Json value = rule.per_layer ? value_for_all_layers(*found, name) : *found;
      setting.nulled = !setting.given && value.is_null();
      if (value.is_null()) continue;
      if (setting.given && !same_value(value, setting.value)) {
        refuse("'{}' is {} but '{}' is {}, and they mean the same", setting.name, shown_value(setting.value),
               name, shown_value(value));
      }
      setting.name = name;
      setting.value = value;
      setting.given = true;
    }
    if (setting.fixed) {
      const Json::array_t& allowed = items(rule.value, key);
      const auto is_value = [&](const Json& one) { return same_value(one, setting.value); };
      if (setting.given && std::ranges::none_of(allowed, is_value)) {
        refuse("'{}' is {}, but this model_type has {}", setting.name, shown_value(setting.value),
               allowed.front().is_null() ? "none" : shown_value(allowed.front()));
      }
      setting.value = allowed.front();
    }
    settings_[key] = std::move(setting);
  }
}

const ConfigKeys::Setting& ConfigKeys::setting(std::string_view key) const {
  static const Setting absent{.fixed = true};
  const auto found = settings_.find(key);
  return found != settings_.end() ? found->second : absent;
}

const Json& ConfigKeys::json(std::string_view key) const { return setting(key).value; }

Params ConfigKeys::scalar(std::string_view key) const {
  if (json(key).is_null()) refuse("it has no '{}'", name(key).empty() ? key : name(key));
  Params one = scalar_members(Json::object({{name(key), json(key)}}));
  if (one.empty()) refuse("'{}' must be one value, not {}", name(key), shown_value(json(key)));
  return one;
}

int64_t ConfigKeys::size(std::string_view key, int64_t least, int64_t most) const {
  const int64_t value = scalar(key).integer(name(key));
  if (value < least || value > most)
    refuse("'{}' must be between {} and {}, not {}", name(key), least, most, value);
  return value;
}

float ConfigKeys::number(std::string_view key) const {
  const auto value = static_cast<float>(scalar(key).real(name(key)));
  if (!std::isfinite(value)) refuse("'{}' must be a finite number, not {}", name(key), value);
  return value;
}

float ConfigKeys::positive(std::string_view key) const {
  const auto value = static_cast<float>(scalar(key).real(name(key)));
  if (!std::isfinite(value) || value <= 0) refuse("'{}' must be a positive number, not {}", name(key), value);
  return value;
}

// A model's code tests a flag with `if`, so null is false there, and not the default.
bool ConfigKeys::flag(std::string_view key) const {
  return (is_fixed(key) || !is_null(key)) && scalar(key).flag(name(key));
}

std::string ConfigKeys::text(std::string_view key) const { return scalar(key).text(name(key)); }

void check_unknown_keys(const Json& root, const Json& text, const Family& family) {
  for (const Json* level : {&text, &root}) {
    for (const auto& [name, value] : members(*level, "the configuration")) {
      if (name == "quantization_config" || name == "expert_dtype") continue;  // QuantConfig reads these
      if (level == &text && is_section(family, name)) {
        check_section(value, name, family);
        continue;
      }
      if (value.empty() || !may_concern_the_layer(name)) continue;
      if (name == "per_layer_config" && leaves_every_layer_alone(value, family)) continue;
      const KeyRule* rule = rule_named(family, name);
      if (rule == nullptr) refuse_unknown_key(name);
      if (rule->use != KeyRule::Use::Ignored && level != &text && !same_value(value, member(text, name)))
        refuse("'{}' is {} outside 'text_config', and not the same inside it", name, shown_value(value));
    }
  }
}

}  // namespace moecheck
