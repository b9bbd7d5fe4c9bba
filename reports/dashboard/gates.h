// What the gate says of the newest runs, and which of their failures are known.
#pragma once

#include "reports/gate/gate.h"
#include "reports/standing.h"

namespace moecheck {

// Whether `later` repeats `earlier`: the same kind and suite, with a backend, a device and cases in common.
bool repeats_run(const StoredRun& earlier, const StoredRun& later);

struct GatedRun {
  size_t baseline = 0;
  size_t run = 0;  // the baseline itself, if nothing has repeated it
  GateReport report;
};

struct GateVerdicts {
  std::vector<GatedRun> gates;
  std::map<const Result*, std::string> known;  // with the reasons of GateReport::excused
};

// A baseline is an accepted run that no later accepted one repeats. Each judges the newest run that repeats
// it. If the user has `named` the only baseline of a kind, it judges the newest run of that kind, whatever
// that holds.
GateVerdicts gate_newest_runs(const std::vector<StoredRun>& runs, const Standing& standing,
                              const GateRules& rules, bool named = false);

}  // namespace moecheck
