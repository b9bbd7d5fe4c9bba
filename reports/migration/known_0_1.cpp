#include "reports/migration/known_0_1.h"

#include <algorithm>

#include "reports/gate/names.h"
#include "reports/migration/sentences_0_1.h"

namespace moecheck {
namespace {

void add_message_limits(KnownFailure& entry, const std::string& message) {
  const MessageFacts facts = read_message_0_1(entry.status, message, true);
  entry.kinds = facts.kinds;
  entry.property = facts.property;
  entry.verdict = facts.verdict;
  entry.within_bound = facts.size.within_bound;
  entry.tensor = facts.tensor;
  entry.error = facts.error;
  if (facts.size.times_bound) entry.max_times_bound = kMostErrorGrowth * *facts.size.times_bound;
  if (facts.kinds.empty()) {
    entry.error = facts.rest;
  } else if (entry.status != Status::Fail) {
    // What is not moecheck's own wording is something that the backend printed.
    for (std::string_view piece : split_at(facts.rest, "*")) {
      const size_t line_end = piece.find('\n');
      if (line_end != std::string_view::npos) piece.remove_prefix(line_end);
      if (line_end != std::string_view::npos || !is_wording_of_0_1(piece))
        entry.output += (entry.output.empty() ? "*" : "") + std::string(piece) + "*";
    }
  }
}

void add_pattern_limits(KnownFailure& entry, const std::string& text) {
  entry.other_patterns = text.find('*') != std::string::npos;
  if (text.find_first_not_of("* ") == std::string::npos) return;
  for (const PatternFacts& pattern : read_patterns_0_1(text, entry.stage)) {
    entry.patterns.push_back({pattern.kinds, pattern.numbers});
    if (pattern.gain) entry.gain = gains_near(*pattern.gain);
  }
}

}  // namespace

void add_limits_from_0_1(KnownFailure& entry, const DescribedInWords& words,
                         std::span<const KnownFault> faults) {
  if (!words.message.empty()) add_message_limits(entry, words.message);
  if (!words.pattern.empty()) add_pattern_limits(entry, words.pattern);
  if (!words.extent.empty()) limit_to_place(entry, read_extent_0_1(words.extent));
  if (words.known_fault.find_first_not_of("* ") == std::string::npos) return;
  for (const KnownFault& fault : faults) {
    if (words.known_fault.ends_with("(" + fault.name + ")") ||
        fits_wildcards(words.known_fault, fault.description + " (" + fault.name + ")"))
      entry.faults.push_back(fault.name);
  }
  if (entry.faults.empty()) entry.faults.push_back(words.known_fault);
}

}  // namespace moecheck
