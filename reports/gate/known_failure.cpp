#include "reports/gate/known_failure.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "reports/gate/names.h"
#include "reports/json_text.h"

namespace moecheck {
namespace {

// Messages are full of brackets and question marks, so '*' is the only wildcard.
bool fits_wildcards(std::string_view pattern, const std::string& text) {
  std::string escaped;
  for (const char c : pattern) {
    if (c == '?' || c == '[' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return fnmatch(escaped.c_str(), text.c_str(), 0) == 0;
}

bool fits_if_given(const std::string& pattern, const std::string& text) {
  return pattern.empty() || fits_wildcards(pattern, text);
}

bool fits_name(const std::string& pattern, const std::string& name) {
  return fits_if_given(folded_name(pattern), folded_name(name));
}

bool has_words(const std::string& wanted, const std::string& line) {
  const std::vector<std::string> words = words_of(folded_name(line));
  return std::ranges::all_of(words_of(folded_name(wanted)), [&](const std::string& pattern) {
    return std::ranges::any_of(words, [&](const std::string& word) { return fits_wildcards(pattern, word); });
  });
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// With '*' for each word that holds an address, or any number at all. The digits of a name, as in "gemm1",
// stay.
std::string without_numbers(std::string_view text, bool only_addresses) {
  std::string result;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, std::max<size_t>(text.find(' '), 1));
    const bool varies = only_addresses
                            ? word.find("0x") != std::string_view::npos
                            : std::ranges::any_of(word, is_digit) && (word[0] < 'a' || word[0] > 'z');
    result += varies ? "*" : word;
    text.remove_prefix(word.size());
  }
  return result;
}

}  // namespace

bool is_in_scope(const KnownFailure& entry, const Result& result) {
  return fits_name(entry.backend, result.backend) && fits_name(entry.tactic, result.tactic) &&
         fits_name(entry.device, result.device) && has_words(entry.case_words, result.case_line);
}

bool fails_as_described(const KnownFailure& entry, const Result& result) {
  const Diagnosis diagnosis = result.diagnosis.value_or(Diagnosis{});
  return result.status == entry.status && fits_wildcards(entry.stage, diagnosis.stage) &&
         fits_wildcards(entry.pattern, diagnosis.pattern) && fits_if_given(entry.extent, diagnosis.extent) &&
         fits_if_given(entry.known_fault, diagnosis.known_fault) &&
         fits_if_given(entry.message, result.message) && fits_if_given(entry.output_hash, result.output_hash);
}

bool describes_a_fault(const KnownFailure& entry) {
  const std::string texts =
      entry.pattern + entry.extent + entry.known_fault + entry.message + entry.output_hash;
  return texts.find_first_not_of("* ") != std::string::npos;
}

KnownFailure entry_for(const Result& failure) {
  const Diagnosis diagnosis = failure.diagnosis.value_or(Diagnosis{});
  const bool exact = failure.verdict == Verdict::BitExact || failure.verdict == Verdict::Lattice;
  const bool repeats = failure.deterministic || exact || failure.status != Status::Fail;
  // A second fault can leave the diagnosis of the first as it was, but not its bits.
  const bool bits_repeat =
      failure.deterministic && failure.status == Status::Fail && failure.verdict != Verdict::Property;
  // What follows the first line is the backend's own output.
  const size_t line_end = failure.message.find('\n');
  const std::string message =
      failure.message.substr(0, line_end) + (line_end == std::string::npos ? "" : "*");
  return {.backend = failure.backend,
          .tactic = failure.tactic,
          .case_words = failure.case_line,
          .status = failure.status,
          .stage = diagnosis.stage,
          .pattern = repeats ? diagnosis.pattern : without_numbers(diagnosis.pattern, false),
          // Without a pattern, only the extent tells one fault from another.
          .extent = repeats || diagnosis.pattern.empty() ? diagnosis.extent : "",
          .known_fault = diagnosis.known_fault,
          .message = without_numbers(message, repeats),
          .output_hash = bits_repeat ? failure.output_hash : ""};
}

std::string entry_json(const KnownFailure& entry) {
  std::string text;
  for (const auto& [name, member] : kKnownFailureKeys) {
    if (text.empty() || !(entry.*member).empty())
      text += fmt::format("{}\"{}\": {}", text.empty() ? "{" : ", ", name, json_string(entry.*member));
  }
  if (entry.status != Status::Fail) text += fmt::format(R"(, "status": "{}")", name_of(entry.status));
  return text + "}";
}

}  // namespace moecheck
