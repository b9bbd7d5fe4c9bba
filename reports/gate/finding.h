// What a gate has to say.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "reports/result.h"

namespace moecheck {

struct GateFinding {
  // In the order in which they are shown.
  enum class Kind : uint8_t {
    // These fail the gate,
    NewFailure,
    ChangedBits,
    LostCoverage,
    WeakerCheck,
    Slowdown,
    Unmet,
    // these keep it from passing,
    Obstacle,
    RefusedTiming,
    // and these are only told.
    Change,
    PossibleSlowdown,
    OldFailure,
    KnownFailure,
    Fixed,
    Speedup,
  };
  using Quotes = std::vector<std::pair<std::string, std::string>>;  // each with a label of ours, or none

  Kind kind = Kind::Change;
  std::string subject;  // from the files
  std::string what;     // only our own words and numbers, so it is never escaped
  Quotes quotes;        // from the files
};

enum class GateOutcome : uint8_t { Passed, Undecided, Failed };

struct GateReport {
  std::vector<GateFinding> findings;
  GateFinding::Quotes runs;        // which two they were
  std::vector<std::string> scope;  // sentences of ours on how much was compared
  bool accepted = false;           // the run became the baseline, whatever was found
  // Why each failure was let through, by its index among the run's results. The reason is the known
  // failure's, or empty if the baseline fails in the same way.
  std::map<size_t, std::string> excused;

  GateOutcome outcome() const;
};

// With the backend, tactic and case as its subject.
GateFinding finding_on(const Result& result, GateFinding::Kind kind, std::string what,
                       GateFinding::Quotes quotes = {});

}  // namespace moecheck
