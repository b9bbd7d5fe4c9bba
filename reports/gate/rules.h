// The gate's rules, by subject. Each adds what it finds to the report.
#pragma once

#include "reports/gate/gate.h"
#include "reports/gate/pairing.h"

namespace moecheck {

void compare_failures(const StoredRun& run, const Pairing& pairing, const GateRules& rules,
                      GateReport& report);
// Cases that are no longer checked, or less well.
void compare_coverage(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                      GateReport& report);
void compare_bits(const Pairing& pairing, GateReport& report);
void compare_speed(const Pairing& pairing, const SlowdownRule& rule, GateReport& report);
// What may explain the rest: libraries, drivers, devices, tactics and profiles.
void compare_setups(const StoredRun& baseline, const StoredRun& run, const Pairing& pairing,
                    GateReport& report);

inline bool both_passed(const ResultPair& pair) {
  return pair.before != nullptr && pair.before->status() == Status::Pass &&
         pair.after->status() == Status::Pass;
}
inline bool is_fuzz(const StoredRun& run) { return run.kind == "fuzz"; }
inline bool is_lone_shard(const StoredRun& run) { return run.shards > 1; }

// "A -> B"
std::string from_to(const std::string& before, const std::string& after);
// Of the pair's tactic and profile.
GateFinding::Quotes changes_in(const ResultPair& pair);

}  // namespace moecheck
