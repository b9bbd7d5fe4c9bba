#include "cases/suite.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "cases/files/json.h"
#include "reference/core/error.h"

namespace moecheck {

std::map<std::string, std::string_view> embedded_suites();

namespace {

constexpr int64_t kSuiteFormat = 1;
constexpr size_t kMostCases = 100'000;
constexpr size_t kMostCoverAxes = 8;
constexpr std::string_view kExtension = ".json";

void allow_members(const Json& object, std::string_view what, const std::vector<std::string>& known) {
  for (const auto& [key, value] : members(object, what)) {
    if (std::ranges::find(known, key) == known.end())
      refuse_unknown(fmt::format("member of {}", what), key, known);
  }
}

template <typename T>
T read_member(const Json& object, std::string_view key, T fallback, std::string_view wanted) {
  if (member(object, key).is_null()) return fallback;
  if (const T* value = as<T>(member(object, key))) return *value;
  refuse("'{}' must be {}", key, wanted);
}

std::string text_member(const Json& object, std::string_view key, std::string fallback = "") {
  return read_member(object, key, std::move(fallback), "text");
}

// Alternatives, as words of a case line. A list holds words; {"key": [values]} gives key=value.
struct SuiteAxis {
  std::string prefix;
  std::span<const Json> values;

  std::string words(size_t index) const {
    const Json& value = values[index];
    if (const auto* text = as<std::string>(value)) return prefix + *text;
    // A script may write 16 as 16.0.
    const auto* real = as<double>(value);
    return prefix + (real != nullptr ? fmt::format("{}", *real) : to_json_text(value));
  }
};

SuiteAxis read_axis(const Json& json) {
  if (as<std::string>(json) != nullptr) return {"", {&json, 1}};
  const auto* keyed = as<Json::object_t>(json);
  if (keyed != nullptr && keyed->size() != 1) {
    refuse("an axis such as {{\"tokens\": [1, 16]}} has one key, not {}", keyed->size());
  }
  const Json::array_t& values = items((keyed != nullptr ? keyed->front().second : json), "an axis");
  if (values.empty()) refuse("an axis must not be empty");
  return {keyed != nullptr ? keyed->front().first + "=" : "", values};
}

// An entry is a line, or a list of axes to cross.
std::vector<SuiteAxis> read_entry(const Json& entry) {
  if (as<std::string>(entry) != nullptr) return {read_axis(entry)};
  std::vector<SuiteAxis> axes;
  for (const Json& axis : items(entry, "an entry of 'cases' that is not a line"))
    axes.push_back(read_axis(axis));
  return axes;
}

size_t line_count(const std::vector<SuiteAxis>& axes) {
  size_t count = 1;
  for (const SuiteAxis& axis : axes) count = std::min(count * axis.values.size(), kMostCases + 1);
  return count;
}

// The last axis varies fastest.
std::string crossed_line(const std::vector<SuiteAxis>& axes, size_t index) {
  std::vector<std::string> words(axes.size());
  for (size_t axis = axes.size(); axis-- > 0;) {
    words[axis] = axes[axis].words(index % axes[axis].values.size());
    index /= axes[axis].values.size();
  }
  return join(words, " ");
}

std::vector<std::string> words_of_axis(const Json& json) {
  const SuiteAxis axis = read_axis(json);
  std::vector<std::string> words(axis.values.size());
  for (size_t i = 0; i < words.size(); ++i) words[i] = axis.words(i);
  return words;
}

std::optional<Cover> read_cover(const Json& group) {
  const Json& json = member(group, "cover");
  if (json.is_null()) return std::nullopt;
  allow_members(json, "a cover", {"base", "axes", "data"});
  Cover cover{.base = text_member(json, "base")};
  for (const auto& [name, axis] : members(member(json, "axes"), "'axes'"))
    cover.axes.push_back(words_of_axis(axis));
  if (cover.axes.size() < 2 || cover.axes.size() > kMostCoverAxes)
    refuse("a cover needs from 2 to {} axes", kMostCoverAxes);
  if (!member(json, "data").is_null()) cover.data = words_of_axis(member(json, "data"));
  for (const std::string& data : cover.data) kDataNames.parse(data);
  return cover;
}

// It has at most a line for each pair of values.
size_t most_lines(const Cover& cover) {
  size_t pairs = 0;
  size_t earlier = 0;
  for (const std::vector<std::string>& axis : cover.axes)
    pairs += axis.size() * std::exchange(earlier, earlier + axis.size());
  return pairs;
}

// Before any line is parsed, so that the refusal is quick.
void check_line_count(const std::vector<const Json*>& groups) {
  size_t count = 0;
  for (const Json* group : groups) {
    for (const Json& entry : items(member(*group, "cases"), "'cases'"))
      count += line_count(read_entry(entry));
    if (const std::optional<Cover> cover = read_cover(*group)) count += most_lines(*cover);
  }
  if (count > kMostCases) refuse("it lists more cases than the limit, {}", kMostCases);
  if (count == 0) refuse("the suite has no cases; list lines under \"cases\"");
}

// `seen` holds the lines of the suite so far.
SuiteGroup read_group(const Json& json, std::set<std::string>& seen) {
  SuiteGroup group{text_member(json, "name", "cases"), text_member(json, "description")};
  group.properties = kPropertiesNames.parse(text_member(json, "properties", "all"));
  group.sequence = read_member(json, "sequence", false, "true or false");
  group.cover = read_cover(json);
  const auto add = [&](CaseLine line) {
    if (seen.insert(to_string(line)).second) group.cases.push_back(std::move(line));
  };
  for (const Json& entry : items(member(json, "cases"), "'cases'")) {
    const std::vector<SuiteAxis> axes = read_entry(entry);
    for (size_t index = 0; index < line_count(axes); ++index) {
      const std::string text = crossed_line(axes, index);
      try {
        add(parse_case_line(text));
      } catch (const InputError& error) {
        refuse("group '{}', case '{}': {}", printable(group.name), printable(text), error.what());
      }
    }
  }
  try {
    if (group.cover) std::ranges::for_each(covering_lines(*group.cover), add);
  } catch (const InputError& error) {
    refuse("group '{}': {}", printable(group.name), error.what());
  }
  return group;
}

Suite read_suite(const Json& json, const std::string& name) {
  allow_members(json, "a suite", {"format", "name", "description", "ladder", "groups", "cases"});
  if (scalar_members(json).integer("format", 0) != kSuiteFormat)
    refuse("a suite needs \"format\": {}; this moecheck reads no other", kSuiteFormat);
  Suite suite{text_member(json, "name", name), text_member(json, "description"),
              read_member(json, "ladder", false, "true or false")};
  std::vector<const Json*> groups;
  if (!member(json, "cases").is_null()) groups.push_back(&json);
  for (const Json& group : items(member(json, "groups"), "'groups'")) {
    allow_members(group, "a group", {"name", "description", "properties", "sequence", "cases", "cover"});
    groups.push_back(&group);
  }
  check_line_count(groups);
  std::set<std::string> seen;
  for (const Json* group : groups) suite.groups.push_back(read_group(*group, seen));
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
  if (!path.has_parent_path() && !same_name(path.extension().string(), kExtension))
    return parse_suite(suite_text(name_or_path), name_or_path);
  return read_suite_from(read_json_file(path), path.string());
}

}  // namespace moecheck
