#include "harness/ranks/merge.h"

#include <algorithm>

#include "cases/rank_split.h"

namespace moecheck {
namespace {

void keep_lower_clock(double& lowest, double clock) {
  if (clock > 0 && (lowest == 0 || clock < lowest)) lowest = clock;
}

// Each rank gives its own farthest call, so the result may hold rows of several.
template <typename Answer>
Drift merge_drifts(const Problem& whole, const std::vector<Answer>& ranks) {
  Drift merged;
  std::vector<TensorMap> outputs;
  for (const Answer& rank : ranks) {
    if (!rank.drift.farthest) return {};
    outputs.push_back({{"out", rank.drift.farthest}});
    merged.distances.resize(std::max(merged.distances.size(), rank.drift.distances.size()));
    for (size_t call = 0; call < rank.drift.distances.size(); ++call)
      merged.distances[call] = std::max(merged.distances[call], rank.drift.distances[call]);
  }
  merged.farthest = join_outputs(whole, outputs).at("out");
  return merged;
}

}  // namespace

void keep_common(std::vector<std::string>& names, const std::vector<std::string>& others) {
  std::erase_if(names, [&](const std::string& name) { return std::ranges::count(others, name) == 0; });
}

Acceptance merge_acceptances(const std::vector<Acceptance>& ranks) {
  Acceptance merged = ranks.front();
  for (const Acceptance& rank : ranks) {
    keep_common(merged.stages, rank.stages);
    merged.claims.deterministic &= rank.claims.deterministic;
    merged.claims.batch_invariant &= rank.claims.batch_invariant;
    merged.claims.in_place |= rank.claims.in_place;
    for (const auto& [key, value] : ranks.front().profile.entries()) {
      if (!rank.profile.has(key) || rank.profile.entries().at(key) != value) merged.profile.erase(key);
    }
  }
  return merged;
}

RunResult merge_runs(const Problem& whole, const std::vector<RunResult>& ranks) {
  RunResult merged{.checks = ranks.front().checks,
                   .implementation = ranks.front().implementation,
                   .config = ranks.front().config};
  std::vector<TensorMap> outputs;
  for (const RunResult& rank : ranks) {
    outputs.push_back(rank.outputs);
    // A rank without tokens may need no workspace, and so have none to check.
    if (rank.outputs.contains("out") && rank.outputs.at("out").size() > 0)
      keep_common(merged.checks, rank.checks);
  }
  merged.outputs = join_outputs(whole, outputs);
  return merged;
}

Timing merge_timings(const Problem& whole, const std::vector<Timing>& ranks) {
  // The first rank leads the sampling, and each of its samples is already the slowest rank's.
  Timing merged = ranks.front();
  static_cast<RunResult&>(merged) = merge_runs(whole, {ranks.begin(), ranks.end()});
  merged.drift = merge_drifts(whole, ranks);
  for (const Timing& rank : ranks) {
    keep_lower_clock(merged.clock_mhz, rank.clock_mhz);
    keep_lower_clock(merged.memory_clock_mhz, rank.memory_clock_mhz);
    merged.throttled |= rank.throttled;
    for (const auto& [stage, median_us] : rank.stages_us) {
      const auto known = std::ranges::find(merged.stages_us, stage, &std::pair<std::string, double>::first);
      if (known == merged.stages_us.end()) {
        merged.stages_us.emplace_back(stage, median_us);
      } else {
        known->second = std::max(known->second, median_us);
      }
    }
  }
  return merged;
}

Repeats merge_repeats(const Problem& whole, const std::vector<Repeats>& ranks) {
  return {.drift = merge_drifts(whole, ranks),
          .seconds = std::ranges::max(ranks, {}, &Repeats::seconds).seconds};
}

Params merge_ceilings(const std::vector<Ceilings>& ranks) {
  Params merged = ranks.front().values;
  for (const Ceilings& rank : ranks) {
    for (const auto& [key, value] : rank.values.entries()) {
      const bool is_rate = std::holds_alternative<double>(value);
      if (!merged.has(key) || (is_rate && merged.entries().at(key) < value)) merged.set(key, value);
    }
  }
  return merged;
}

}  // namespace moecheck
