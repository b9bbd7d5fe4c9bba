// The one JSON tree, which keeps the members of an object in the file's order.
#pragma once

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "reference/core/error.h"

namespace moecheck {

using Json = nlohmann::ordered_json;
using JsonMember = Json::object_t::value_type;

// Returns null if the value has another type.
template <typename T>
const T* as(const Json& json) {
  return json.get_ptr<const T*>();
}

// Returns null if there is no such member, or if this is no object. A constant tree's [] does not check.
inline const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found != object.end() ? *found : null;
}

// Bytes that are not UTF-8 become U+FFFD.
inline std::string to_json_text(const Json& json, bool indented = false) {
  return json.dump(indented ? 2 : -1, ' ', false, Json::error_handler_t::replace);
}

template <typename Container>
const Container& contents(const Json& json, std::string_view what, std::string_view wanted) {
  static const Container none;
  if (const auto* held = as<Container>(json)) return *held;
  if (!json.is_null()) refuse("{} must be {}, not {}", what, wanted, printable(to_json_text(json), 60));
  return none;
}

// Null counts as empty. Other types are refused; `what` names this value in the message.
inline const Json::array_t& items(const Json& json, std::string_view what) {
  return contents<Json::array_t>(json, what, "a list in [ ]");
}
inline const Json::object_t& members(const Json& json, std::string_view what) {
  return contents<Json::object_t>(json, what, "an object in { }");
}

// Rounded to so many digits, and written without ".0" if it is whole.
inline Json json_number(double value, int digits = 17) {
  if (digits < 17) value = std::strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr);
  return value == std::floor(value) && std::fabs(value) < 0x1p53 ? Json(static_cast<int64_t>(value))
                                                                 : Json(value);
}

}  // namespace moecheck
