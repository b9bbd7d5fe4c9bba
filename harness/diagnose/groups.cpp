#include "harness/diagnose/groups.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "harness/diagnose/conditions.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// What failures must agree on to have one cause, before any is explained by another.
struct Symptom {
  std::string backend;
  std::string tactic;
  FailureKind kind;  // WrongValues for all that are about values
  Culprit culprit;
  std::string detail;  // the damaged tensor, the error, the op or the property

  auto operator<=>(const Symptom&) const = default;
};

struct Cluster {
  Symptom symptom;
  std::vector<Result*> members;
};

// Sizes, addresses and ranks vary from case to case.
std::string without_numbers(const std::string& error) {
  std::string text = without_addresses(error);
  std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
  return text;
}

Symptom symptom_of(const Result& result) {
  const Failure& failure = *result.failure();
  if (!is_about_values(failure.kind))
    return {result.backend, result.tactic, failure.kind, failure.culprit,
            failure.tensor + without_numbers(failure.error)};
  const std::string detail =
      result.op == "moe_layer" || result.op == "experts" ? failure.property : result.op;
  return {result.backend, result.tactic, FailureKind::WrongValues, failure.culprit,
          failure.culprit == Culprit::Unknown ? detail : ""};
}

bool shares_a_scheme(const Cluster& part, const Cluster& whole) {
  std::set<std::string> schemes;
  for (const Result* result : whole.members) schemes.insert(result->scheme);
  return 2 * std::ranges::count_if(part.members,
                                   [&](const Result* result) { return schemes.contains(result->scheme); }) >
         std::ssize(part.members);
}

// Whether the cause of `whole` accounts for `part` too, about which less is known.
bool explains(const Cluster& whole, const Cluster& part) {
  const Symptom& known = whole.symptom;
  const Symptom& vague = part.symptom;
  if (std::tie(known.backend, known.tactic, known.kind) !=
          std::tie(vague.backend, vague.tactic, vague.kind) ||
      known.kind != FailureKind::WrongValues)
    return false;
  if (vague.culprit != Culprit::Unknown)
    return vague.culprit != known.culprit && includes(vague.culprit, known.culprit);
  if (known.culprit == Culprit::Routing || vague.detail == "layout" || !shares_a_scheme(part, whole))
    return false;
  return known.culprit != Culprit::Unknown || (known.detail.empty() && !vague.detail.empty());
}

std::vector<Cluster> clusters_of(StoredRun& run) {
  std::vector<Cluster> clusters;
  std::map<Symptom, size_t> places;
  for (Result& result : run.results) {
    if (!result.failed()) continue;
    const auto [place, is_new] = places.try_emplace(symptom_of(result), clusters.size());
    if (is_new) clusters.push_back({place->first});
    clusters[place->second].members.push_back(&result);
  }
  const auto size_of = [](const Cluster& cluster) { return cluster.members.size(); };
  std::ranges::stable_sort(clusters, std::greater(), size_of);
  for (Cluster& part : clusters) {
    const auto whole = std::ranges::find_if(
        clusters, [&](const Cluster& other) { return !other.members.empty() && explains(other, part); });
    if (whole == clusters.end()) continue;
    std::ranges::copy(std::exchange(part.members, {}), std::back_inserter(whole->members));
    std::ranges::sort(whole->members);
  }
  std::erase_if(clusters, [](const Cluster& cluster) { return cluster.members.empty(); });
  std::ranges::stable_sort(clusters, std::greater(), size_of);
  return clusters;
}

// Returns the case's line with the batch of the call that failed, or nothing for a recorded case.
std::optional<CaseLine> line_of(const Result& result) {
  try {
    CaseLine line = parse_case_line(result.case_line);
    if (result.failed() && result.failure()->occasion.call == CallKind::OtherBatch &&
        result.failure()->occasion.count > 0)
      line.tokens = result.failure()->occasion.count;
    return line;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

Separation separation_of(const StoredRun& run, const Cluster& cluster) {
  std::vector<CaseLine> failing;
  for (const Result* result : cluster.members) {
    const std::optional<CaseLine> line = line_of(*result);
    if (!line) return {};
    failing.push_back(*line);
  }
  std::vector<CaseLine> passing;
  for (const Result& result : run.results) {
    if (failing.size() < 2 || !result.outcome.is_proof() || result.backend != cluster.symptom.backend ||
        result.tactic != cluster.symptom.tactic)
      continue;
    // A case that never tried the property says nothing about it.
    const auto tried = [&](const Result* failed) {
      const std::string& property = failed->failure()->property;
      return property.empty() || std::ranges::count(result.checks, property) > 0;
    };
    if (const std::optional<CaseLine> line =
            std::ranges::any_of(cluster.members, tried) ? line_of(result) : std::nullopt)
      passing.push_back(*line);
  }
  return separate(failing, passing);
}

// Returns the patterns that two in three of the members show.
std::vector<PatternKind> shared_patterns(const Cluster& cluster) {
  std::map<PatternKind, int64_t> counts;
  for (const Result* result : cluster.members) {
    for (const ErrorPattern& pattern : result->failure()->patterns) ++counts[pattern.kind];
  }
  std::vector<PatternKind> kinds;
  for (const auto& [kind, count] : counts) {
    if (3 * count >= 2 * std::ssize(cluster.members)) kinds.push_back(kind);
  }
  return kinds;
}

// A fault is often not told from its rivals in one case, so a third of the searches is enough. Empty if none
// has that.
std::string shared_fault(const Cluster& cluster) {
  std::map<std::string, int64_t> counts;
  for (const Result* result : cluster.members) {
    if (const std::optional<KnownFault>& fault = result->failure()->known_fault) ++counts[fault->name];
  }
  const auto most = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  return most != counts.end() &&
                 3 * most->second >= std::min(std::ssize(cluster.members), kMostSearchesForAFault)
             ? most->first
             : "";
}

std::optional<Recurrence> pooled_recurrence(const Cluster& cluster) {
  Recurrence pooled;
  for (const Result* result : cluster.members) {
    const Recurrence own = result->failure()->recurrence.value_or(Recurrence());
    pooled = {pooled.wrong + own.wrong, pooled.calls + own.calls};
  }
  return pooled.calls > 0 ? std::optional(pooled) : std::nullopt;
}

// The member about which most is known.
const Result* example_of(const Cluster& cluster, const std::string& fault) {
  return std::ranges::max(cluster.members, {}, [&](const Result* result) {
    const Failure& failure = *result->failure();
    return std::tuple(failure.replay.trial == ReplayTrial::Failed, !failure.shrunk_case.empty(),
                      failure.culprit == cluster.symptom.culprit,
                      failure.known_fault.value_or(KnownFault()).name == fault, failure.property.empty());
  });
}

}  // namespace

void group_failures(StoredRun& run, bool is_whole) {
  run.groups.clear();
  for (const Cluster& cluster : clusters_of(run)) {
    const std::string fault = shared_fault(cluster);
    Separation separation = separation_of(run, cluster);
    run.groups.push_back({.failures = std::ssize(cluster.members),
                          .example = example_of(cluster, fault) - run.results.data(),
                          .culprit = cluster.symptom.culprit,
                          .conditions = std::move(separation.conditions),
                          .passes = separation.passes,
                          .patterns = shared_patterns(cluster),
                          .recurrence = pooled_recurrence(cluster)});
    for (Result* result : cluster.members) {
      Failure& failure = *result->outcome.failure();
      failure.group = std::ssize(run.groups);
      failure.fault_is_chance = failure.known_fault && failure.known_fault->name != fault;
      if (is_whole) failure.culprit = cluster.symptom.culprit;
    }
  }
}

}  // namespace moecheck
