// Suites: lists of case lines, kept as JSON that a user can copy and edit (docs/cases.md).
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cases/covering.h"

namespace moecheck {

// How much is done with a case after its first call. Each level includes those before it.
enum class Properties : uint8_t { None, Cheap, All, Soak };
inline constexpr EnumNames<Properties, 4> kPropertiesNames{"properties", {"none", "cheap", "all", "soak"}};

struct SuiteGroup {
  std::string name;
  std::string description;
  std::vector<CaseLine> cases;
  Properties properties = Properties::All;
  bool sequence = false;       // its cases must meet the same worker, in order
  std::optional<Cover> cover;  // from which its last cases come
};

struct Suite {
  std::string name;
  std::string description;
  bool ladder = false;  // the groups are rungs: each rests on those before it
  std::vector<SuiteGroup> groups;

  // Returns the cases of all groups, in order. No line comes twice.
  std::vector<CaseLine> cases() const;
};

// The suites that are compiled in.
std::vector<std::string> suite_names();
// The JSON text of one of them, for a user to start from.
std::string_view suite_text(std::string_view name);

// One of those, or a file: a name with a slash, or that ends in ".json".
Suite load_suite(std::string_view name_or_path);
// `source` names the text in messages.
Suite parse_suite(std::string_view text, std::string_view source);

}  // namespace moecheck
