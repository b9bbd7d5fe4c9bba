#include "cases/files/json.h"

#include <optional>

#include "cases/files/about_file.h"
#include "cases/files/text_encoding.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr size_t kLongestParameterName = 128;

template <typename Container>
const Container& contents(const Json& json, std::string_view what, std::string_view wanted) {
  static const Container none;
  if (const auto* held = json.as<Container>()) return *held;
  if (!json.is_null()) refuse("{} must be {}, not {}", what, wanted, printable(to_json_text(json), 60));
  return none;
}

std::optional<Params::Value> scalar_of(const Json& json) {
  if (const auto* flag = json.as<bool>()) return *flag;
  if (const auto* integer = json.as<int64_t>()) return *integer;
  if (const auto* real = json.as<double>()) return *real;
  if (const auto* text = json.as<std::string>()) return *text;
  return std::nullopt;
}

std::string list_text(const Json::Array& items, std::string_view key) {
  std::vector<std::string> texts;
  for (const Json& item : items) {
    const std::optional<Params::Value> value = scalar_of(item);
    if (!value) refuse("the list '{}' may hold only names and numbers", printable(key));
    texts.push_back(to_string(*value));
  }
  return join(texts);
}

void flatten(const Json::Object& object, const std::string& prefix, Params& params) {
  for (const auto& [name, value] : object) {
    const std::string key = prefix + name;
    // Else a short file could give millions of values a long key each.
    if (key.size() > kLongestParameterName) {
      refuse("the key '{}' is longer than the limit, {} bytes", printable(key, 60), kLongestParameterName);
    }
    if (const auto* nested = value.as<Json::Object>()) {
      flatten(*nested, key + ".", params);
    } else if (!value.is_null()) {
      if (params.has(key)) refuse("'{}' is given twice, nested and with a dot; keep one", printable(key));
      const auto* items = value.as<Json::Array>();
      params.set(key, items != nullptr ? Params::Value(list_text(*items, key)) : *scalar_of(value));
    }
  }
}

}  // namespace

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  if (const auto* object = as<Object>()) {
    for (const JsonMember& member : *object) {
      if (member.key == key) return member.value;
    }
  }
  return null;
}

const Json::Array& Json::items(std::string_view what) const {
  return contents<Array>(*this, what, "a list in [ ]");
}

const Json::Object& Json::members(std::string_view what) const {
  return contents<Object>(*this, what, "an object in { }");
}

Params params_from_json(const Json& object) {
  Params params;
  flatten(object.members("the parameters"), "", params);
  return params;
}

Params scalar_members(const Json& object) {
  Params params;
  for (const auto& [key, value] : object.members("the configuration")) {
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

Json to_json(const Params& params) {
  Json::Object object;
  for (const auto& [key, value] : params.entries()) {
    object.push_back({key, std::visit([](const auto& held) { return Json{held}; }, value)});
  }
  return {std::move(object)};
}

std::string to_json_text(const Params& params, bool indented) {
  return to_json_text(to_json(params), indented);
}

}  // namespace moecheck
