#include "harness/gate/known_failures_file.h"

#include <algorithm>

#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr int64_t kKnownFailuresFormat = 1;

Status failure_status(const std::string& name) {
  std::vector<std::string> names;
  for (const Status status : all_values(Status{})) {
    if (!is_failure(status)) continue;
    if (same_name(name_of(status), name)) return status;
    names.emplace_back(name_of(status));
  }
  refuse_unknown("status", name, names);
}

void set_key(KnownFailure& entry, const JsonMember& member) {
  const auto* key = std::ranges::find_if(
      kKnownFailureKeys, [&](const KnownFailureKey& row) { return same_name(row.name, member.key); });
  if (key == kKnownFailureKeys.end() && !same_name(member.key, "status")) {
    std::vector<std::string> names{"status"};
    for (const KnownFailureKey& row : kKnownFailureKeys) names.emplace_back(row.name);
    refuse_unknown("key", member.key, names);
  }
  const auto* text = member.value.as<std::string>();
  if (text == nullptr) refuse("'{}' must be text in quotes", member.key);
  if (key == kKnownFailureKeys.end()) {
    entry.status = failure_status(*text);
  } else {
    entry.*key->text = *text;
  }
}

bool is_blank(const std::string& text) { return text.find_first_not_of(" \t\n") == std::string::npos; }

KnownFailure read_entry(const Json& json) {
  KnownFailure entry;
  for (const JsonMember& member : json.members("it")) set_key(entry, member);
  if (is_blank(entry.reason)) refuse("it needs a 'reason'");
  if (is_blank(entry.backend)) refuse("it needs a 'backend'");
  if (!describes_a_fault(entry))
    refuse("it would hide any fault; give the failure's 'pattern', 'extent', 'known_fault' or 'message'");
  return entry;
}

}  // namespace

std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path) {
  const Json json = read_json_file(path);
  return about_file(path, [&] {
    for (const JsonMember& member : json.members("the file")) {
      if (member.key != "format" && member.key != "failures")
        refuse_unknown("key", member.key, {"format", "failures"});
    }
    const int64_t format =
        json["format"].is_null() ? kKnownFailuresFormat : scalar_members(json).integer("format");
    if (format != kKnownFailuresFormat)
      refuse("it has format {}, and this moecheck reads format {}", format, kKnownFailuresFormat);
    std::vector<KnownFailure> entries;
    for (const Json& item : json["failures"].items("'failures'")) {
      try {
        entries.push_back(read_entry(item));
      } catch (const InputError& error) {
        refuse("failure {}: {}", entries.size() + 1, error.what());
      }
    }
    return entries;
  });
}

}  // namespace moecheck
