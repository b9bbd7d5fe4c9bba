// The one JSON reader, and a plain tree that keeps its parser out of other files.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "reference/core/params.h"

namespace moecheck {

inline constexpr size_t kDeepestJson = 64;
inline constexpr size_t kMostJsonValues = 4'000'000;

struct JsonMember;

struct Json {
  using Array = std::vector<Json>;
  using Object = std::vector<JsonMember>;  // in the file's order, each key once

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value;

  // Null if it holds another type.
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
  bool is_null() const { return value.index() == 0; }
  // That member; null if there is none, or if this is no object.
  const Json& operator[](std::string_view key) const;
  // Null counts as empty. Other types are refused; `what` names this value in the message.
  const Array& items(std::string_view what) const;
  const Object& members(std::string_view what) const;
};

struct JsonMember {
  std::string key;
  Json value;
};

// JSON as people and Python save it: with a byte order mark, in UTF-16, with comments and trailing commas,
// and with Infinity and NaN, bare or as {"__float__": "NaN"}. A key given twice with different values is
// refused. Errors start with `source` and the line.
Json parse_json(std::string_view text, std::string_view source);
Json read_json_file(const std::filesystem::path& path);
// RFC 8259 and nothing more. Of keys given twice, the last wins.
Json parse_strict_json(std::string_view text, std::string_view source);

// Strict JSON on one line, or with a line for each member.
std::string to_json_text(const Json& json, bool indented = false);

// From an object. Nested objects become dotted keys, lists become text with commas, and nulls are dropped.
Params params_from_json(const Json& object);
// Only the members that are neither objects, lists nor null.
Params scalar_members(const Json& object);
Params params_from_json_text(std::string_view text, std::string_view source = "JSON");
Params read_params_file(const std::filesystem::path& path);
// One flat object, which reads back as the same Params.
Json to_json(const Params& params);
std::string to_json_text(const Params& params, bool indented = false);

}  // namespace moecheck
