#include "cases/files/json.h"

#include <optional>

#include "cases/files/about_file.h"
#include "cases/files/atomic_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr size_t kLongestParameterName = 128;

std::optional<Params::Value> scalar_of(const Json& json) {
  if (const auto* flag = as<bool>(json)) return *flag;
  if (const auto* integer = as<int64_t>(json)) return *integer;
  if (const auto* real = as<double>(json)) return *real;
  if (const auto* text = as<std::string>(json)) return *text;
  return std::nullopt;
}

std::string list_text(const Json::array_t& items, std::string_view key) {
  std::vector<std::string> texts;
  for (const Json& item : items) {
    const std::optional<Params::Value> value = scalar_of(item);
    if (!value) refuse("the list '{}' may hold only names and numbers", printable(key));
    texts.push_back(to_string(*value));
  }
  return join(texts);
}

void flatten(const Json::object_t& object, const std::string& prefix, Params& params) {
  for (const auto& [name, value] : object) {
    const std::string key = prefix + name;
    // Without this limit, a short file could give millions of values a long key each.
    if (key.size() > kLongestParameterName) {
      refuse("the key '{}' is longer than the limit, {} bytes", printable(key, 60), kLongestParameterName);
    }
    if (const auto* nested = as<Json::object_t>(value)) {
      flatten(*nested, key + ".", params);
    } else if (!value.is_null()) {
      if (params.has(key)) refuse("'{}' is given twice, nested and with a dot; keep one", printable(key));
      const auto* items = as<Json::array_t>(value);
      params.set(key, items != nullptr ? Params::Value(list_text(*items, key)) : *scalar_of(value));
    }
  }
}

}  // namespace

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.native());
}

Params params_from_json(const Json& object) {
  Params params;
  flatten(members(object, "the parameters"), "", params);
  return params;
}

Params scalar_members(const Json& object) {
  Params params;
  for (const auto& [key, value] : members(object, "the configuration")) {
    if (const std::optional<Params::Value> scalar = scalar_of(value)) params.set(key, *scalar);
  }
  return params;
}

Params params_from_json_text(std::string_view text, std::string_view source) {
  return about_file(source, [&] { return params_from_json(parse_json(text, source)); });
}

Params read_params_file(const std::filesystem::path& path) {
  return about_file(path, [&] { return params_from_json(read_json_file(path)); });
}

Json json_of(const Params& params) {
  Json object = Json::object();
  for (const auto& [key, value] : params.entries()) {
    object[key] = std::visit([](const auto& held) { return Json(held); }, value);
    if (const auto* real = std::get_if<double>(&value); real != nullptr && !std::isfinite(*real))
      object[key] = {{kFloatKey, std::isnan(*real) ? "NaN" : *real < 0 ? "-Infinity" : "Infinity"}};
  }
  return object;
}

std::string to_json_text(const Params& params, bool indented) {
  return to_json_text(json_of(params), indented);
}

}  // namespace moecheck
