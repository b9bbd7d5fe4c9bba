#include "reports/summary.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <tuple>

#include "reports/cause_text.h"
#include "reports/failure_text.h"
#include "reports/identified.h"
#include "reports/kernels.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// Results grouped by a key, in order of first appearance.
template <typename KeyOf>
auto group_by(const StoredRun& run, KeyOf key_of) {
  using Key = decltype(key_of(run.results.front()));
  std::vector<std::pair<Key, std::vector<const Result*>>> groups;
  std::map<Key, size_t> positions;
  for (const Result& result : run.results) {
    const auto [position, added] = positions.try_emplace(key_of(result), groups.size());
    if (added) groups.push_back({position->first, {}});
    groups[position->second].second.push_back(&result);
  }
  return groups;
}

template <typename Predicate>
std::string count_cell(const std::vector<const Result*>& results, Predicate predicate) {
  const int64_t count =
      std::ranges::count_if(results, [&](const Result* result) { return predicate(*result); });
  return count == 0 ? "-" : with_commas(count);
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

bool checked_an_accelerator(const StoredRun& run) {
  return std::ranges::any_of(run.results, [&](const Result& result) {
    const auto device = std::ranges::find(run.devices, result.device, &Device::name);
    return result.outcome.is_conclusive() && device != run.devices.end() && device->accelerator;
  });
}

void add_speed_remarks(const StoredRun& run, std::vector<std::string>& remarks) {
  for (const auto& [key, results] :
       group_by(run, [](const Result& r) { return std::pair(subject_of(r), r.device); })) {
    double log_sum = 0;
    int64_t points = 0;
    for (const Result* result : results) {
      if (!result->measurement || !result->measurement->floor_us || *result->measurement->floor_us <= 0)
        continue;
      log_sum += std::log(*result->measurement->floor_us / result->measurement->median_us);
      ++points;
    }
    if (points == 0) continue;
    remarks.push_back(fmt::format("{} on {} runs at {:.1f}% of roofline (geometric mean of {}).", key.first,
                                  key.second, 100 * std::exp(log_sum / static_cast<double>(points)),
                                  counted(points, "point")));
  }
}

void add_bound_remarks(const StoredRun& run, std::vector<std::string>& remarks) {
  for (const auto& [backend, results] : group_by(run, [](const Result& r) { return r.backend; })) {
    std::vector<double> widths;
    std::set<std::string> declared;
    for (const Result* result : results) {
      const std::optional<double> width = result->outcome.evidence().bound_width;
      if (result->status() == Status::Pass && width) widths.push_back(*width);
      declared.insert(result->declared.begin(), result->declared.end());
    }
    std::ranges::sort(widths);
    if (!widths.empty()) {
      remarks.push_back(
          fmt::format("{}'s bounded passes allow an error of {:.1f}% (median), and {:.1f}% at most.", backend,
                      100 * widths[widths.size() / 2], 100 * widths.back()));
    }
    for (const std::string& arithmetic : declared)
      remarks.push_back(fmt::format("{} declares {}.", backend, arithmetic));
  }
}

// Results come in the order of the rungs.
void add_rung_remarks(const StoredRun& run, std::vector<std::string>& remarks) {
  for (const auto& [backend, results] : group_by(run, [](const Result& r) { return r.backend; })) {
    const auto failure = std::ranges::find_if(results, &Result::failed);
    if (failure == results.end()) continue;
    const Culprit culprit = (*failure)->failure()->culprit;
    remarks.push_back(fmt::format("The lowest rung that {} fails is '{}'{}", backend, (*failure)->group,
                                  culprit == Culprit::Unknown
                                      ? ": start there."
                                      : fmt::format(". Start with its cause, {}.", culprit_text(culprit))));
  }
}

}  // namespace

int64_t count_status(const StoredRun& run, Status status) {
  return std::ranges::count(run.results, status, &Result::status);
}

int64_t count_failures(const StoredRun& run) { return std::ranges::count_if(run.results, &Result::failed); }

int64_t count_proofs(const StoredRun& run) {
  return std::ranges::count_if(run.results, &Outcome::is_proof, &Result::outcome);
}

bool checked_nothing(const StoredRun& run) {
  return std::ranges::none_of(run.results, &Outcome::is_conclusive, &Result::outcome);
}

Table verdict_table(const StoredRun& run) {
  Table table{{"backend", "scheme"}};
  for (const Verdict verdict : all_values(Verdict{})) table[0].emplace_back(name_of(verdict));
  for (const Status status : all_values(Status{})) {
    if (status != Status::Pass) table[0].emplace_back(name_of(status));
  }
  auto groups = group_by(run, [](const Result& r) { return std::pair(r.backend, scheme_or_op(r)); });
  std::ranges::sort(groups, {}, [](const auto& group) { return group.first; });
  for (const auto& [key, results] : groups) {
    std::vector<std::string> row{key.first, key.second};
    for (const Verdict verdict : all_values(Verdict{})) {
      row.push_back(count_cell(results, [&](const Result& r) {
        return r.status() == Status::Pass && r.outcome.verdict() == verdict;
      }));
    }
    for (const Status status : all_values(Status{})) {
      if (status != Status::Pass)
        row.push_back(count_cell(results, [&](const Result& r) { return r.status() == status; }));
    }
    table.push_back(std::move(row));
  }
  return table;
}

Table ladder_table(const StoredRun& run) {
  Table table{{"backend", "rung", "state", "passed", "failed", "unsupported", "skipped"}};
  if (!run.ladder) return table;
  auto rungs = group_by(run, [](const Result& r) { return std::pair(r.backend, r.group); });
  std::ranges::stable_sort(rungs, {}, [](const auto& rung) { return rung.first.first; });
  for (const auto& [key, results] : rungs) {
    const auto with = [](Status status) {
      return [status](const Result& r) { return r.status() == status; };
    };
    const auto proofs = std::ranges::count_if(results, [](const Result* r) { return r->outcome.is_proof(); });
    const bool whole =
        std::ranges::all_of(results, [](const Result* r) { return r->status() == Status::Pass; });
    const char* state = proofs == 0 ? "not checked" : whole ? "holds" : "holds in part";
    table.push_back(
        {key.first, key.second, std::ranges::any_of(results, &Result::failed) ? "FAILS" : state,
         count_cell(results, with(Status::Pass)), count_cell(results, std::mem_fn(&Result::failed)),
         count_cell(results, with(Status::Unsupported)), count_cell(results, with(Status::Skipped))});
  }
  return table;
}

Table unchecked_table(const StoredRun& run) {
  Table table{{"backend", "status", "cases", "reason"}};
  for (const auto& [key, results] : group_by(run, [](const Result& r) {
         return std::tuple(r.backend, r.status(), r.failed() ? "" : first_line(r.message()));
       })) {
    const auto& [backend, status, reason] = key;
    if (status != Status::Unsupported && status != Status::Skipped) continue;
    table.push_back({backend, std::string(name_of(status)), with_commas(std::ssize(results)), reason});
  }
  return table;
}

Table missed_checks_table(const StoredRun& run) {
  std::map<std::tuple<std::string, std::string, std::string>, int64_t> counts;
  for (const Result& result : run.results) {
    for (const MissedCheck& missed : result.missed_checks)
      ++counts[{result.backend, missed.check, first_line(missed.reason)}];
  }
  Table table{{"backend", "property not tested", "cases", "reason"}};
  for (const auto& [key, count] : counts)
    table.push_back({std::get<0>(key), std::get<1>(key), with_commas(count), std::get<2>(key)});
  return table;
}

std::vector<std::string> remarks(const StoredRun& run) {
  std::vector<std::string> lines;
  if (!run.complete) lines.emplace_back("This run is incomplete: it was cut short.");
  for (const Unmet& unmet : run.unmet) lines.push_back("NOT MET: " + unmet_text(unmet) + ".");
  if (run.ladder) add_rung_remarks(run, lines);
  add_speed_remarks(run, lines);
  add_bound_remarks(run, lines);
  std::ranges::move(loader_remarks(run), std::back_inserter(lines));
  std::ranges::move(identification_remarks(run), std::back_inserter(lines));
  const int64_t sampled = std::ranges::count_if(run.results, [](const Result& r) {
    return r.status() == Status::Pass && r.outcome.evidence().rows < r.rows;
  });
  if (sampled > 0)
    lines.push_back(
        fmt::format("In {} that passed, only some of the rows were compared.", counted(sampled, "result")));
  const int64_t partly =
      std::ranges::count_if(run.results, [](const Result& r) { return !r.missed_checks.empty(); });
  if (partly > 0)
    lines.push_back(fmt::format("In {}, some properties could not be tested.", counted(partly, "result")));
  for (const BackendRecord& backend : run.backends) {
    if (!backend.problem.empty())
      lines.push_back(fmt::format("{} did not run: {}", backend.name, backend.problem));
  }
  if (!checked_an_accelerator(run)) lines.emplace_back("No GPU was checked.");
  return lines;
}

std::string headline(const StoredRun& run) {
  const int64_t passed = count_status(run, Status::Pass);
  const int64_t failed = count_failures(run);
  return fmt::format("{}{} passed, {} failed, {} unsupported, {} skipped",
                     checked_nothing(run) ? "Nothing was checked: " : "", with_commas(passed),
                     with_commas(failed), with_commas(count_status(run, Status::Unsupported)),
                     with_commas(count_status(run, Status::Skipped)));
}

bool has_good_time(const Result& result) {
  return result.status() == Status::Pass && result.measurement && result.measurement->median_us > 0;
}

std::string scheme_or_op(const Result& result) {
  return result.scheme.empty() ? "(" + result.op + ")" : result.scheme;
}

std::string subject_of(const Result& result) {
  return result.tactic.empty() || result.tactic == "default" ? result.backend
                                                             : result.backend + "/" + result.tactic;
}

std::vector<std::pair<std::string, std::string>> failure_lines(const Result& result) {
  std::vector<std::pair<std::string, std::string>> lines;
  const auto add = [&](const char* label, const std::string& text) {
    if (!text.empty()) lines.emplace_back(label, text);
  };
  const Failure& failure = *result.failure();
  const FailureWords words = failure_words(failure);
  const std::optional<Verdict> verdict = result.outcome.verdict();
  if (!failure.stage.empty()) add("first wrong stage", failure.stage + ": " + words.extent);
  add("", words.example);
  add(verdict ? name_of(*verdict).data() : "reason", words.message);
  add("implementation",
      result.config.empty() ? result.implementation : result.implementation + ", " + result.config);
  add("cause", culprit_text(failure.culprit));
  if (failure.recurrence) add("rate", recurrence_text(*failure.recurrence));
  add("pattern", words.pattern);
  add("resembles", words.known_fault);
  add("shrunk to", failure.shrunk_case);
  add("replay", replay_text(failure.replay));
  if (failure.replay.trial == ReplayTrial::Passed)
    add("", "That command passed when it was tried in a new worker.");
  add("shrunk replay", failure.replay.of_shrunk);
  return lines;
}

}  // namespace moecheck
