#include "reports/compare/caveats.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "reports/gate/gate.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

using Notes = std::vector<ComparisonNote>;

constexpr size_t kMostRunsNamed = 3;
constexpr double kFloorsAgreeWithin = 0.02;

std::set<size_t> runs_of(const SideToCompare& side) {
  std::set<size_t> runs;
  for (const Sighting& sighting : side.results) runs.insert(sighting.run);
  return runs;
}

void note_unfinished_runs(const std::vector<StoredRun>& runs, const SideToCompare& side, char letter,
                          Notes& notes) {
  const int64_t count = std::ranges::count_if(
      runs_of(side), [&](size_t index) { return !runs[index].complete || runs[index].shards > 1; });
  if (count > 0)
    notes.push_back({"", fmt::format("{} rests on {}", letter, counted(count, "incomplete run"))});
}

// A kernel's time at one point is no recommendation if it is wrong at another.
void note_failing_kernels(const SideToCompare& side, char letter, Notes& notes) {
  std::map<std::string, int64_t> failures;
  for (const Sighting& sighting : side.results) {
    const Result& result = *sighting.result;
    if (result.failed()) ++failures[subject_of(result) + " on " + result.device];
  }
  for (const auto& [kernel, count] : failures)
    notes.push_back({kernel, fmt::format("in {} it fails {}", letter, counted(count, "case"))});
}

void note_choice_of_kernels(const SideToCompare& side, char letter, Notes& notes) {
  std::set<std::string> kernels;
  for (const Sighting& sighting : side.results) {
    if (has_good_time(*sighting.result)) kernels.insert(subject_of(*sighting.result));
  }
  if (kernels.size() > 1)
    notes.push_back({"", fmt::format("At each point, {} is the fastest of its {} kernels that passed there",
                                     letter, kernels.size())});
}

void note_unlike_conditions(const std::vector<StoredRun>& runs, const std::vector<PointPair>& timed,
                            Notes& notes) {
  const auto note = [&](const auto& differ, std::string_view what) {
    if (const int64_t count = std::ranges::count_if(timed, differ); count > 0)
      notes.push_back({"", fmt::format("At {}, {}", counted(count, "point"), what)});
  };
  note([](const PointPair& pair) { return pair.a->result == pair.b->result; },
       "A and B are the very same result");
  note([&](const PointPair& pair) { return runs[pair.a->run].host != runs[pair.b->run].host; },
       "A and B ran on different hosts. The intervals do not cover the difference between two cards");
  note(
      [](const PointPair& pair) {
        const std::optional<double> a = pair.a->result->measurement->floor_us;
        const std::optional<double> b = pair.b->result->measurement->floor_us;
        return a > 0 && b > 0 && std::fabs(*b / *a - 1) > kFloorsAgreeWithin;
      },
      "A and B were stored with different rooflines. Both are held to the higher one");
}

}  // namespace

ComparedSide describe_side(const std::vector<StoredRun>& runs, const SideToCompare& side) {
  ComparedSide described{side.name};
  std::set<std::pair<size_t, std::string_view>> used;
  for (const Sighting& sighting : side.results) used.emplace(sighting.run, sighting.result->backend);
  for (const auto& [index, name] : used) {
    const StoredRun& run = runs[index];
    if (!run.label.empty()) described.labels.insert(run.label);
    const auto backend = std::ranges::find(run.backends, name, &BackendRecord::name);
    if (backend == run.backends.end()) continue;
    std::string source = backend->name + (backend->version.empty() ? "" : " " + backend->version);
    const auto device = std::ranges::find(run.devices, backend->device, &Device::name);
    if (device != run.devices.end() && !device->driver.empty()) source += ", " + device->driver;
    if (std::ranges::count(described.sources, source) == 0) described.sources.push_back(source);
  }
  const std::set<size_t> own = runs_of(side);
  for (const size_t index : own | std::views::reverse | std::views::take(kMostRunsNamed))
    described.sources.push_back(description_of(runs[index]));
  if (own.size() > kMostRunsNamed)
    described.sources.push_back("and " + counted(std::ssize(own) - int64_t{kMostRunsNamed}, "earlier run"));
  return described;
}

Notes caveats_of(const std::vector<StoredRun>& runs, const SideToCompare& a, const SideToCompare& b,
                 const std::vector<PointPair>& timed) {
  Notes notes;
  for (const auto& [side, letter] : {std::pair(&a, 'A'), std::pair(&b, 'B')}) {
    if (!compares_each_kernel_with_itself(a, b)) note_choice_of_kernels(*side, letter, notes);
    note_unfinished_runs(runs, *side, letter, notes);
    note_failing_kernels(*side, letter, notes);
  }
  note_unlike_conditions(runs, timed, notes);
  return notes;
}

}  // namespace moecheck
