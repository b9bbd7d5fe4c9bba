#include "cases/suite.h"

#include <algorithm>
#include <set>

#include "cases/files/json.h"
#include "reference/core/error.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_suites();

namespace {

constexpr int64_t kSuiteFormat = 1;
constexpr size_t kMostCases = 100'000;
constexpr std::string_view kExtension = ".json";

void allow_members(const Json& object, std::string_view what, const std::vector<std::string>& known) {
  for (const JsonMember& member : object.members(what)) {
    if (std::ranges::find(known, member.key) == known.end())
      refuse_unknown(fmt::format("member of {}", what), member.key, known);
  }
}

template <typename T>
T read_member(const Json& object, std::string_view key, T fallback, std::string_view wanted) {
  if (object[key].is_null()) return fallback;
  if (const T* value = object[key].as<T>()) return *value;
  refuse("'{}' must be {}", key, wanted);
}

std::string text_member(const Json& object, std::string_view key, std::string fallback = "") {
  return read_member(object, key, std::move(fallback), "text");
}

// The alternatives of one axis, as words of a case line. A list holds words; {"key": [values]} gives
// key=value.
std::vector<std::string> read_axis(const Json& axis) {
  if (const auto* words = axis.as<std::string>()) return {*words};
  std::string prefix;
  const Json* values = &axis;
  if (const auto* members = axis.as<Json::Object>()) {
    if (members->size() != 1)
      refuse("an axis such as {{\"tokens\": [1, 16]}} has one key, not {}", members->size());
    prefix = members->front().key + "=";
    values = &members->front().value;
  }
  std::vector<std::string> choices;
  for (const Json& value : values->items("an axis")) {
    const auto* text = value.as<std::string>();
    choices.push_back(prefix + (text != nullptr ? *text : to_json_text(value)));
  }
  if (choices.empty()) refuse("an axis must not be empty");
  return choices;
}

// An entry is a line, or a list of axes to cross. The last axis varies fastest.
std::vector<std::string> expand(const Json& entry) {
  if (const auto* line = entry.as<std::string>()) return {*line};
  std::vector<std::string> lines{""};
  for (const Json& axis : entry.items("an entry of 'cases' that is not a line")) {
    const std::vector<std::string> choices = read_axis(axis);
    if (lines.size() * choices.size() > kMostCases) refuse("an entry makes more than {} cases", kMostCases);
    std::vector<std::string> longer;
    for (const std::string& line : lines) {
      for (const std::string& choice : choices)
        longer.push_back(line.empty() ? choice : fmt::format("{} {}", line, choice));
    }
    lines = std::move(longer);
  }
  return lines;
}

// `seen` holds the lines of the suite so far.
SuiteGroup read_group(const Json& json, std::set<std::string>& seen) {
  SuiteGroup group{text_member(json, "name", "cases"), text_member(json, "description")};
  for (const Json& entry : json["cases"].items("'cases'")) {
    for (const std::string& text : expand(entry)) {
      try {
        CaseLine line = parse_case_line(text);
        if (seen.insert(to_string(line)).second) group.cases.push_back(std::move(line));
      } catch (const InputError& error) {
        refuse("group '{}', case '{:.200}': {}", group.name, text, error.what());
      }
    }
    if (seen.size() > kMostCases) refuse("a suite holds at most {} cases", kMostCases);
  }
  return group;
}

Suite read_suite(const Json& json, const std::string& name) {
  allow_members(json, "a suite", {"format", "name", "description", "ladder", "groups", "cases"});
  const auto format = read_member<int64_t>(json, "format", 0, "a whole number");
  if (format != kSuiteFormat)
    refuse("a suite needs \"format\": {}; this moecheck reads no other", kSuiteFormat);
  Suite suite{text_member(json, "name", name), text_member(json, "description"),
              read_member(json, "ladder", false, "true or false")};
  std::set<std::string> seen;
  if (!json["cases"].is_null()) suite.groups.push_back(read_group(json, seen));
  for (const Json& group : json["groups"].items("'groups'")) {
    allow_members(group, "a group", {"name", "description", "cases"});
    suite.groups.push_back(read_group(group, seen));
  }
  if (seen.empty()) refuse("the suite has no cases; list lines under \"cases\"");
  return suite;
}

Suite read_suite_from(const Json& json, const std::string& source) {
  try {
    return read_suite(json, std::filesystem::path(source).stem().string());
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace

std::vector<CaseLine> Suite::cases() const {
  std::vector<CaseLine> all;
  for (const SuiteGroup& group : groups) all.insert(all.end(), group.cases.begin(), group.cases.end());
  return all;
}

std::vector<std::string> suite_names() {
  std::vector<std::string> names;
  for (const auto& [file, text] : embedded_suites())
    names.push_back(file.substr(0, file.size() - kExtension.size()));
  return names;
}

std::string_view suite_text(std::string_view name) {
  for (const auto& [file, text] : embedded_suites()) {
    if (same_name(file, fmt::format("{}{}", name, kExtension))) return text;
  }
  refuse_unknown("suite", name, suite_names());
}

Suite parse_suite(std::string_view text, std::string_view source) {
  return read_suite_from(parse_json(text, source), std::string(source));
}

Suite load_suite(std::string_view name_or_path) {
  const std::filesystem::path path(name_or_path);
  if (!same_name(path.extension().string(), kExtension))
    return parse_suite(suite_text(name_or_path), name_or_path);
  return read_suite_from(read_json_file(path), path.string());
}

}  // namespace moecheck
