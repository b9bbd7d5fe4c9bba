// Whether a run is as good as its baseline. docs/gate.md gives the rules.
#pragma once

#include <optional>
#include <vector>

#include "reports/gate/finding.h"
#include "reports/gate/known_failure.h"
#include "reports/gate/slowdown.h"

namespace moecheck {

struct GateRules {
  SlowdownRule slowdown;
  // With a list, it alone excuses a failure. Without, one that the baseline has in the same way is not new.
  std::optional<std::vector<KnownFailure>> known;
};

// Its label, kind, suite, time and host.
std::string description_of(const StoredRun& run);

GateReport compare_runs(const StoredRun& baseline, const StoredRun& run, const GateRules& rules);

// Whether later runs could be held to this one.
GateReport judge_as_baseline(const StoredRun& run, const GateRules& rules);

}  // namespace moecheck
