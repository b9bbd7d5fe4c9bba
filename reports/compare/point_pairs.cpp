#include "reports/compare/point_pairs.h"

#include <algorithm>
#include <array>

#include "reports/summary.h"

namespace moecheck {
namespace {

using Candidates = std::vector<const Sighting*>;  // one for each kernel

// Lower is better: the fastest time, then a pass, then a failure, and last a case that did not run.
std::pair<int, double> rank_of(const Sighting* sighting) {
  const Result& result = *sighting->result;
  if (has_good_time(result)) return {0, result.measurement->median_us};
  if (result.status() == Status::Pass) return {1, 0};
  return {result.failed() ? 2 : 3, 0};
}

Candidates::iterator find_kernel(Candidates& candidates, const Result& result) {
  return std::ranges::find_if(candidates, [&](const Sighting* other) {
    return other->result->backend == result.backend && other->result->tactic == result.tactic;
  });
}

// `check` and `bench` may each have a result of one kernel and case. A failure in either voids the time.
void add_candidate(Candidates& candidates, const Sighting& sighting) {
  const auto same = find_kernel(candidates, *sighting.result);
  if (same == candidates.end()) {
    candidates.push_back(&sighting);
  } else if (!(*same)->result->failed() &&
             (sighting.result->failed() || rank_of(&sighting) < rank_of(*same))) {
    *same = &sighting;
  }
}

const Sighting* best_of(const Candidates& candidates) {
  return candidates.empty() ? nullptr : std::ranges::min(candidates, {}, rank_of);
}

// As in the gate, a backend's only tactic answers for its only other one, since defaults change.
void pair_tactics(const Candidates& a, Candidates b, std::vector<PointPair>& pairs) {
  if (a.size() == 1 && b.size() == 1) return pairs.push_back({a.front(), b.front()});
  for (const Sighting* left : a) {
    const auto right = find_kernel(b, *left->result);
    pairs.push_back({left, right == b.end() ? nullptr : *right});
    if (right != b.end()) b.erase(right);
  }
  for (const Sighting* right : b) pairs.push_back({nullptr, right});
}

}  // namespace

bool compares_each_kernel_with_itself(const SideToCompare& a, const SideToCompare& b) {
  if (a.choice != b.choice) return false;
  std::set<std::string_view> backends;
  for (const Sighting& sighting : a.results) backends.insert(sighting.result->backend);
  return std::ranges::any_of(
      b.results, [&](const Sighting& sighting) { return backends.contains(sighting.result->backend); });
}

std::vector<PointPair> pair_points(const SideToCompare& a, const SideToCompare& b) {
  const bool by_kernel = compares_each_kernel_with_itself(a, b);
  std::vector<std::array<Candidates, 2>> points;
  std::map<std::array<std::string_view, 3>, size_t> places;
  for (const size_t side : {0, 1}) {
    for (const Sighting& sighting : (side == 0 ? a : b).results) {
      const Result& result = *sighting.result;
      const auto [place, is_new] = places.try_emplace(
          {result.device, result.case_line, by_kernel ? result.backend : std::string_view()}, points.size());
      if (is_new) points.emplace_back();
      add_candidate(points[place->second][side], sighting);
    }
  }
  std::vector<PointPair> pairs;
  for (const auto& [left, right] : points) {
    if (by_kernel) {
      pair_tactics(left, right, pairs);
    } else {
      pairs.push_back({best_of(left), best_of(right)});
    }
  }
  return pairs;
}

}  // namespace moecheck
