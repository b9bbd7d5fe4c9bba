#include "harness/store/known_failures_file.h"

#include <algorithm>
#include <fstream>

#include "backends/faulty/fault.h"
#include "cases/files/about_file.h"
#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "harness/store/set_aside.h"
#include "reference/core/names.h"
#include "reports/migration/known_0_1.h"

namespace moecheck {
namespace {

constexpr int64_t kKnownFailuresFormat = 1;

// An entry as it is read.
struct DraftEntry {
  KnownFailure entry;
  DescribedInWords words;
  std::optional<Status> status;
  bool lists_patterns = false;
};

const std::string& text_in(const JsonMember& field) {
  const auto* text = as<std::string>(field.second);
  if (text == nullptr) refuse("'{}' must be text in quotes", field.first);
  return *text;
}

template <typename Enum>
Enum value_named(const std::string& name, std::string_view what) {
  std::vector<std::string> names;
  for (const Enum value : all_values(Enum{})) {
    if (same_name(name_of(value), name)) return value;
    names.emplace_back(name_of(value));
  }
  refuse_unknown(what, name, names);
}

double amount_in(const Json& json, const std::string& key) {
  const double amount = json.is_number() ? json.get<double>() : -1;
  if (!(amount >= 0 && amount < 0x1p62)) refuse("'{}' takes numbers from 0 up, without quotes", key);
  return amount;
}

template <typename Number>
Span<Number> span_in(const JsonMember& field) {
  const auto* ends = as<Json::array_t>(field.second);
  if (ends == nullptr || ends->size() != 2)
    refuse("'{}' must be a list of the lowest and the highest", field.first);
  return {static_cast<Number>(amount_in(ends->front(), field.first)),
          static_cast<Number>(amount_in(ends->back(), field.first))};
}

void read_patterns(DraftEntry& draft, const JsonMember& field) {
  draft.lists_patterns = true;
  for (const Json& item : items(field.second, "'patterns'"))
    draft.entry.patterns.push_back({{value_named<PatternKind>(text_in({field.first, item}), "pattern")}});
}

void read_within_bound(DraftEntry& draft, const JsonMember& field) {
  const auto* flag = as<bool>(field.second);
  if (flag == nullptr) refuse("'{}' must be true or false", field.first);
  draft.entry.within_bound = *flag;
}

struct EntryKey {
  std::string_view name;
  void (*read)(DraftEntry&, const JsonMember&);
};

template <auto Member>
void read_text(DraftEntry& draft, const JsonMember& field) {
  draft.entry.*Member = text_in(field);
}
template <auto Member>
void read_words(DraftEntry& draft, const JsonMember& field) {
  draft.words.*Member = text_in(field);
}
template <auto Member>
void read_limit(DraftEntry& draft, const JsonMember& field) {
  draft.entry.*Member = amount_in(field.second, field.first);
}
template <auto Member, typename Number = int64_t>
void read_span(DraftEntry& draft, const JsonMember& field) {
  draft.entry.*Member = span_in<Number>(field);
}

constexpr auto kEntryKeys = std::to_array<EntryKey>({
    {"reason", read_text<&KnownFailure::reason>},
    {"backend", read_text<&KnownFailure::backend>},
    {"tactic", read_text<&KnownFailure::tactic>},
    {"device", read_text<&KnownFailure::device>},
    {"case", read_text<&KnownFailure::case_words>},
    {"schemes",
     [](DraftEntry& d, const JsonMember& m) {
       for (const Json& item : items(m.second, "'schemes'"))
         d.entry.schemes.push_back(text_in({m.first, item}));
     }},
    {"culprit", [](DraftEntry& d,
                   const JsonMember& m) { d.entry.culprit = value_named<Culprit>(text_in(m), "culprit"); }},
    {"max_failures", read_limit<&KnownFailure::max_failures>},
    {"status",
     [](DraftEntry& d, const JsonMember& m) { d.status = value_named<Status>(text_in(m), "status"); }},
    {"kind", [](DraftEntry& d,
                const JsonMember& m) { d.entry.kinds = {value_named<FailureKind>(text_in(m), "kind")}; }},
    {"verdict", [](DraftEntry& d,
                   const JsonMember& m) { d.entry.verdict = value_named<Verdict>(text_in(m), "verdict"); }},
    {"property", read_text<&KnownFailure::property>},
    {"stage", read_text<&KnownFailure::stage>},
    {"tensor", read_text<&KnownFailure::tensor>},
    {"error", read_text<&KnownFailure::error>},
    {"output", read_text<&KnownFailure::output>},
    {"patterns", read_patterns},
    {"fault", [](DraftEntry& d, const JsonMember& m) { d.entry.faults = {text_in(m)}; }},
    {"max_wrong", read_limit<&KnownFailure::max_wrong>},
    {"rows", read_span<&KnownFailure::rows>},
    {"experts", read_span<&KnownFailure::experts>},
    {"columns", read_span<&KnownFailure::columns>},
    {"max_error", read_limit<&KnownFailure::max_error>},
    {"max_times_bound", read_limit<&KnownFailure::max_times_bound>},
    {"gain", read_span<&KnownFailure::gain, double>},
    {"within_bound", read_within_bound},
    {"output_hash", read_text<&KnownFailure::output_hash>},
    {"message", read_words<&DescribedInWords::message>},
    {"pattern", read_words<&DescribedInWords::pattern>},
    {"extent", read_words<&DescribedInWords::extent>},
    {"known_fault", read_words<&DescribedInWords::known_fault>},
});

std::vector<KnownFault> injected_faults() {
  std::vector<KnownFault> faults;
  for (const faulty::Fault& fault : faulty::all_faults())
    faults.push_back({std::string(fault.name), std::string(fault.description)});
  return faults;
}

bool is_blank(const std::string& text) { return text.find_first_not_of(" \t\n") == std::string::npos; }

KnownFailure read_entry(const Json& json) {
  static const std::vector<KnownFault> faults = injected_faults();
  DraftEntry draft;
  for (const JsonMember& field : members(json, "it"))
    find_by_name(kEntryKeys, field.first, "key").read(draft, field);
  KnownFailure& entry = draft.entry;
  const bool has_kind = !entry.kinds.empty();
  entry.status = draft.status.value_or(has_kind ? status_of(entry.kinds.front()) : Status::Fail);
  if (!is_failure(entry.status))
    refuse_unknown("status", name_of(entry.status), {"fail", "crash", "timeout"});
  if (has_kind && status_of(entry.kinds.front()) != entry.status)
    refuse("a failure of kind {} has the status {}", name_of(entry.kinds.front()),
           name_of(status_of(entry.kinds.front())));
  entry.other_patterns = (has_kind || entry.culprit) && !draft.lists_patterns;
  add_limits_from_0_1(entry, draft.words, faults);
  if (is_blank(entry.reason)) refuse("it needs a 'reason'");
  if (is_blank(entry.backend)) refuse("it needs a 'backend'");
  if (!describes_a_fault(entry) && !draft.words.say_anything())
    refuse(
        "it would hide any fault; give the failure's 'patterns', 'fault', 'error', or a limit such as "
        "'max_error'");
  return entry;
}

std::string known_failures_text(const std::vector<std::string>& entries) {
  return fmt::format("{{\"format\": {}, \"failures\": [\n  {}\n]}}\n", kKnownFailuresFormat,
                     join(entries, ",\n  "));
}

}  // namespace

std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path) {
  const Json json = read_json_file(path);
  return about_file(path, [&] {
    for (const JsonMember& field : members(json, "the file")) {
      if (field.first != "format" && field.first != "failures")
        refuse_unknown("key", field.first, {"format", "failures"});
    }
    const int64_t format =
        member(json, "format").is_null() ? kKnownFailuresFormat : scalar_members(json).integer("format");
    if (format != kKnownFailuresFormat)
      refuse("it has format {}, and this moecheck reads format {}", format, kKnownFailuresFormat);
    std::vector<KnownFailure> entries;
    for (const Json& item : items(member(json, "failures"), "'failures'")) {
      try {
        entries.push_back(read_entry(item));
      } catch (const InputError& error) {
        refuse("failure {}: {}", entries.size() + 1, error.what());
      }
    }
    return entries;
  });
}

bool add_known_failure(const std::filesystem::path& path, const KnownFailure& entry) {
  const std::string line = entry_json(entry);
  read_entry(parse_json(line, "the new entry"));
  std::vector<std::string> lines;
  bool kept = false;
  if (std::error_code unreadable; exists(path, unreadable) || unreadable) {
    read_known_failures(path);
    const Json json = read_json_file(path);
    for (const Json& item : items(member(json, "failures"), "'failures'"))
      lines.push_back(to_json_text(item));
    if (std::ranges::count(lines, line) > 0) return false;
    // Comments and the user's own layout do not survive being written again.
    std::ifstream file(path, std::ios::binary);
    kept = std::string(std::istreambuf_iterator<char>(file), {}) != known_failures_text(lines);
    if (kept) set_aside(path);
  }
  lines.push_back(line);
  write_file_atomically(path, known_failures_text(lines));
  return kept;
}

}  // namespace moecheck
