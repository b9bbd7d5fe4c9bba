#include "reports/standing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "reports/command_words.h"
#include "reports/text.h"

namespace moecheck {
namespace {

using HistoryKey = std::array<std::string_view, 5>;

// `bench` tests fewer properties than `check`, so the pass of one does not answer the failure of the other.
HistoryKey case_key(std::string_view kind, const Result& result) {
  return {result.case_line, result.backend, result.tactic, result.device, kind};
}

HistoryKey part_key(std::string_view selection, const StoredRun& run, const Result& result) {
  return {result.scheme, result.backend, result.device, selection, run.kind};
}

// Walks back in time.
class StandingFinder {
 public:
  void add_earlier(const StoredRun& run, size_t index) {
    const std::string& selection = *selections_.insert(selection_of(run)).first;
    std::map<HistoryKey, size_t> sizes;
    for (const Result& result : run.results) ++sizes[part_key(selection, run, result)];
    for (const Result& result : std::views::reverse(run.results)) {
      const HistoryKey part = part_key(selection, run, result);
      // A much smaller run picked among the suite's cases, and says nothing of the rest.
      const bool retired = renewed_[part] > 0 && (run.kind == "fuzz" || 2 * renewed_[part] > sizes[part]);
      add({.result = &result, .run = index, .failing_since = index}, run.kind, retired);
    }
    if (!run.complete || run.shards > 1 || run.suite.empty()) return;
    for (const auto& [part, size] : sizes) renewed_[part] = std::max(renewed_[part], size);
  }

  Standing finish() && {
    std::ranges::reverse(standing_.current);
    return std::move(standing_);
  }

 private:
  struct CaseState {
    std::optional<size_t> current;  // its place among the current results
    bool failing = false;           // in every run from this one on
    bool listed = false;            // among the earlier failures
  };

  void add(Sighting sighting, std::string_view kind, bool retired) {
    const bool failed = sighting.result->failed();
    const auto [found, is_newest] = cases_.try_emplace(case_key(kind, *sighting.result));
    CaseState& state = found->second;
    // A fuzzer may draw one case twice in a run.
    if ((is_newest && !retired) || (state.current && standing_.current[*state.current].run == sighting.run)) {
      state = {standing_.current.size(), failed};
      standing_.current.push_back(sighting);
      standing_.runs.insert(sighting.run);
      return;
    }
    state.failing = state.failing && failed;
    if (state.failing) {
      standing_.current[*state.current].failing_since = sighting.run;
    } else if (failed && !std::exchange(state.listed, true)) {
      if (state.current) sighting.outcome = standing_.current[*state.current].result->status();
      standing_.earlier_failures.push_back(sighting);
    }
  }

  Standing standing_;
  std::set<std::string> selections_;  // that the keys point into
  std::map<HistoryKey, CaseState> cases_;
  std::map<HistoryKey, size_t> renewed_;  // the most results that a later run of a whole suite has for it
};

// Such a run has no result to stand by, and must not pass unseen behind older ones.
void add_empty_runs(const std::vector<StoredRun>& runs, const std::vector<size_t>& among,
                    Standing& standing) {
  const size_t oldest = standing.runs.empty() ? 0 : *standing.runs.begin();
  std::set<HistoryKey> repeated;
  for (const size_t index : std::views::reverse(among)) {
    if (index < oldest) break;
    const StoredRun& run = runs[index];
    if (repeated.insert({run.kind, run.suite, run.host}).second && run.results.empty())
      standing.runs.insert(index);
  }
}

}  // namespace

std::string selection_of(const StoredRun& run) {
  std::vector<std::string> options{"--label",   "--backend", "--device",  "--threads",
                                   "--timeout", "--shrink",  "--samples", "--hardware",
                                   "--require", "--seconds", "--cases"};
  if (run.kind == "fuzz") options.emplace_back("--seed");
  return run.suite + " " + shell_command(without_options(run.request, options));
}

Standing standing_of(const std::vector<StoredRun>& runs, const std::vector<size_t>& among) {
  StandingFinder finder;
  for (const size_t index : std::views::reverse(among)) finder.add_earlier(runs[index], index);
  Standing standing = std::move(finder).finish();
  add_empty_runs(runs, among, standing);
  return standing;
}

Standing standing_of(const std::vector<StoredRun>& runs) {
  std::vector<size_t> all(runs.size());
  std::iota(all.begin(), all.end(), 0);
  return standing_of(runs, all);
}

StoredRun current_run(const std::vector<StoredRun>& runs, const Standing& standing) {
  if (runs.size() == 1) return runs.front();
  StoredRun joined{.complete = true};
  if (!runs.empty()) {
    const StoredRun& last = runs.back();
    joined = {.version = last.version,
              .kind = last.kind,
              .label = last.label,
              .started = last.started,
              .host = last.host,
              .suite = last.suite,
              .complete = true};
  }
  for (const size_t index : std::views::reverse(standing.runs)) {
    const StoredRun& run = runs[index];
    joined.complete = joined.complete && run.complete && run.shards <= 1;
    if (joined.kind != run.kind) joined.kind.clear();
    if (joined.suite != run.suite) joined.suite.clear();
    for (const Unmet& unmet : run.unmet) {
      if (std::ranges::count(joined.unmet, unmet) == 0) joined.unmet.push_back(unmet);
    }
    for (const BackendRecord& backend : run.backends) {
      const auto same = [&](const BackendRecord& other) {
        return other.name == backend.name && (other.device == backend.device || !backend.problem.empty());
      };
      if (std::ranges::none_of(joined.backends, same)) joined.backends.push_back(backend);
    }
    for (const Device& device : run.devices) {
      const auto known = std::ranges::find(joined.devices, device.name, &Device::name);
      if (known == joined.devices.end()) {
        joined.devices.push_back(device);
      } else if (!known->bandwidth && device.bandwidth) {
        *known = device;
      }
    }
  }
  for (const Sighting& sighting : standing.current) {
    joined.results.push_back(*sighting.result);
    joined.results.back().order = std::ssize(joined.results) - 1;
  }
  return joined;
}

}  // namespace moecheck
