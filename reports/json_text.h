// JSON text for the reports: a fast reader, and the quoting of strings.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace moecheck {

struct JsonNode {
  using List = std::vector<JsonNode>;
  using Object = std::vector<std::pair<std::string, JsonNode>>;  // each key once

  std::variant<std::monostate, bool, int64_t, double, std::string, List, Object> value;
};

inline constexpr int64_t kMostResultValues = 20'000'000;  // a result has about thirty, besides its samples
bool has_too_many_values(std::string_view text);

// Takes a byte order mark, comments and trailing commas. Throws ResultsError, naming the cause.
JsonNode parse_json_tree(std::string_view text);

// In quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace moecheck
