// Failures that someone has looked at, and is content to keep for now.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "reports/result.h"

namespace moecheck {

// In each text but the reason, '*' stands for any characters.
struct KnownFailure {
  std::string reason;

  // Where. An empty one fits all.
  std::string backend;
  std::string tactic;
  std::string device;
  std::string case_words;  // each must be a word of the case's line

  // How. An empty stage or pattern fits only a failure that has none; the other empty ones fit all.
  Status status = Status::Fail;
  std::string stage;
  std::string pattern;
  std::string extent;
  std::string known_fault;
  std::string message;
  std::string output_hash;
};

struct KnownFailureKey {
  std::string_view name;
  std::string KnownFailure::* text;
};

// The keys of an entry in the file, besides "status".
inline constexpr std::array<KnownFailureKey, 11> kKnownFailureKeys{
    {{"reason", &KnownFailure::reason},
     {"backend", &KnownFailure::backend},
     {"tactic", &KnownFailure::tactic},
     {"device", &KnownFailure::device},
     {"case", &KnownFailure::case_words},
     {"stage", &KnownFailure::stage},
     {"pattern", &KnownFailure::pattern},
     {"extent", &KnownFailure::extent},
     {"known_fault", &KnownFailure::known_fault},
     {"message", &KnownFailure::message},
     {"output_hash", &KnownFailure::output_hash}}};

// Whether the entry speaks of this case and backend, however the result came out.
bool is_in_scope(const KnownFailure& entry, const Result& result);
bool fails_as_described(const KnownFailure& entry, const Result& result);
// If not, the entry would hide any fault.
bool describes_a_fault(const KnownFailure& entry);

// An entry for just this failure, less what may differ when it comes again. It has no reason yet.
KnownFailure entry_for(const Result& failure);
// On one line, as in the file.
std::string entry_json(const KnownFailure& entry);

}  // namespace moecheck
