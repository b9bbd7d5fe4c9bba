#include "reports/dashboard/usual_comparisons.h"

#include <algorithm>
#include <ranges>

#include "reports/summary.h"

namespace moecheck {
namespace {

// Of each of the three kinds. It keeps the page small; `moecheck compare` makes any other.
constexpr size_t kMostComparisonsOfAKind = 12;

using SidePairs = std::vector<std::pair<SideToCompare, SideToCompare>>;

SideToCompare side_of_run(const std::vector<StoredRun>& runs, size_t index) {
  const StoredRun& run = runs[index];
  const std::string name = run.kind + " " + (run.label.empty() ? run.started : run.label);
  return side_of(run.accepted ? name + " (baseline)" : name, {}, standing_of(runs, {index}).current);
}

// The last run of another commit, or else simply the last.
std::optional<size_t> predecessor_of(const std::vector<StoredRun>& runs, size_t index) {
  std::optional<size_t> last;
  for (size_t earlier = index; earlier-- > 0;) {
    if (!repeats_run(runs[earlier], runs[index])) continue;
    if (runs[index].label.empty() || runs[earlier].label != runs[index].label) return earlier;
    last = last.value_or(earlier);
  }
  return last;
}

SidePairs pairs_of_runs(const std::vector<StoredRun>& runs, const Standing& standing,
                        const std::vector<GatedRun>& gates) {
  std::vector<std::pair<size_t, size_t>> indices;
  for (const GatedRun& gate : gates) {
    if (gate.baseline != gate.run) indices.emplace_back(gate.baseline, gate.run);
  }
  for (const size_t index : std::views::reverse(standing.runs)) {
    const std::optional<size_t> earlier =
        indices.size() < kMostComparisonsOfAKind ? predecessor_of(runs, index) : std::nullopt;
    if (earlier && std::ranges::count(indices, std::pair(*earlier, index)) == 0)
      indices.emplace_back(*earlier, index);
  }
  std::ranges::stable_partition(indices, [&](const auto& pair) { return runs[pair.second].kind == "bench"; });
  SidePairs pairs;
  for (const auto& [before, after] : indices) {
    if (runs[after].kind != "fuzz") pairs.emplace_back(side_of_run(runs, before), side_of_run(runs, after));
  }
  return pairs;
}

// With the failures and refusals at those points.
std::vector<Sighting> at_timed_points(const std::vector<Sighting>& results) {
  std::set<std::pair<std::string_view, std::string_view>> timed;
  for (const Sighting& sighting : results) {
    if (has_good_time(*sighting.result)) timed.emplace(sighting.result->case_line, sighting.result->device);
  }
  std::vector<Sighting> kept;
  std::ranges::copy_if(results, std::back_inserter(kept), [&](const Sighting& sighting) {
    return timed.contains({sighting.result->case_line, sighting.result->device});
  });
  return kept;
}

// For each backend, a timed result of each of its tactics, in the order in which they ran.
std::map<std::string, std::vector<const Result*>> timed_tactics(const std::vector<Sighting>& results) {
  std::map<std::string, std::vector<const Result*>> tactics;
  for (const Sighting& sighting : results) {
    if (!has_good_time(*sighting.result)) continue;
    std::vector<const Result*>& own = tactics[sighting.result->backend];
    if (std::ranges::count(own, sighting.result->tactic, &Result::tactic) == 0)
      own.push_back(sighting.result);
  }
  return tactics;
}

}  // namespace

std::vector<TwoWayComparison> usual_comparisons(const std::vector<StoredRun>& runs, const Standing& standing,
                                                const std::vector<GatedRun>& gates, double process_noise) {
  std::vector<TwoWayComparison> comparisons;
  const auto add = [&](const SidePairs& pairs, bool needs_times) {
    const size_t most = comparisons.size() + kMostComparisonsOfAKind;
    for (size_t i = 0; i < pairs.size() && comparisons.size() < most; ++i) {
      TwoWayComparison comparison = compare_sides(runs, pairs[i].first, pairs[i].second, process_noise);
      const auto tells_something = [&](const DeviceComparison& device) {
        return !device.timed.empty() || !device.refused.empty() ||
               (!needs_times && !device.other_status.empty());
      };
      if (std::ranges::any_of(comparison.devices, tells_something))
        comparisons.push_back(std::move(comparison));
    }
  };
  add(pairs_of_runs(runs, standing, gates), false);

  const std::vector<Sighting> results = at_timed_points(standing.current);
  const auto tactic_side = [&](const Result* result) {
    return side_of(result->backend + "/" + result->tactic, {{{result->backend, result->tactic}}}, results);
  };
  SidePairs backends;
  SidePairs tactics;
  for (const auto& [backend, own] : timed_tactics(results)) {
    const KernelChoice choice{{{backend}}};
    backends.emplace_back(side_of(backend, choice, results),
                          side_of("the best of the others", other_backends(choice), results));
    for (size_t i = 1; i < own.size(); ++i)
      tactics.emplace_back(tactic_side(own.front()), tactic_side(own[i]));
  }
  add(backends, true);
  add(tactics, true);
  return comparisons;
}

}  // namespace moecheck
