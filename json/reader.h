#pragma once

#include "json/tree.h"

namespace moecheck {

inline constexpr size_t kDeepestJson = 64;
inline constexpr size_t kMostJsonValues = 4'000'000;

// transformers writes the numbers that JSON lacks as {"__float__": "NaN"}.
inline constexpr const char* kFloatKey = "__float__";

struct JsonLimits {
  size_t values = kMostJsonValues;
  bool takes_zeros = false;  // \u0000, which would cut short a message or a file name
};

// JSON as people and Python save it: with a byte order mark, in UTF-16, with comments and trailing commas,
// and with Infinity and NaN. A key given twice with different values is refused. Errors start with `source`
// and the line.
Json parse_json(std::string_view text, std::string_view source, JsonLimits limits = {});

// RFC 8259 and nothing more. Of keys given twice, the last wins.
Json parse_strict_json(std::string_view text, std::string_view source);

}  // namespace moecheck
