#include "harness/cli/compare.h"

#include <fmt/core.h>

#include <algorithm>

#include "cases/files/atomic_file.h"
#include "harness/cli/report.h"
#include "harness/cli/side_names.h"
#include "harness/runs/find_runs.h"
#include "harness/store/baseline_file.h"
#include "harness/store/hardware_file.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reports/compare/comparison_text.h"
#include "reports/dashboard/dashboard.h"
#include "reports/gate/names.h"
#include "reports/hardware/run_devices.h"
#include "reports/text.h"

namespace moecheck {
namespace {

std::vector<StoredRun> runs_by_time(const std::vector<std::string>& paths) {
  std::vector<StoredRun> runs = find_runs(paths);
  std::ranges::stable_sort(runs, {}, &StoredRun::started);
  return runs;
}

// Adds the runs at `path` to `runs`. A run's own folder means that run, and not the earlier ones kept in it.
NamedSide read_side(const std::string& path, std::vector<StoredRun>& runs) {
  std::error_code unusable;
  if (!std::filesystem::exists(path, unusable))
    refuse("there is no run at '{}'. If that is a backend, a tactic or a label, give its runs with --in",
           printable(path));
  std::vector<StoredRun> own =
      exists(results_file_of(path), unusable) ? std::vector{read_run(path)} : runs_by_time({path});
  NamedSide side;
  for (StoredRun& run : own) {
    side.runs.push_back(runs.size());
    runs.push_back(std::move(run));
  }
  return side;
}

bool has_words(const std::string& line, const std::vector<std::string>& patterns) {
  const std::vector<std::string> words = words_of(folded_name(line));
  return std::ranges::all_of(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(words, [&](const std::string& word) { return fits_wildcards(pattern, word); });
  });
}

SideToCompare results_of_side(const std::string& name, const NamedSide& named,
                              const std::vector<StoredRun>& runs, const std::string& case_words) {
  SideToCompare side = side_of(name, named.choice, standing_of(runs, named.runs).current);
  if (side.results.empty()) refuse("'{}' has no results in those runs", printable(name));
  const std::vector<std::string> patterns = words_of(folded_name(case_words));
  std::erase_if(side.results,
                [&](const Sighting& sighting) { return !has_words(sighting.result->case_line, patterns); });
  if (side.results.empty())
    refuse("no case of '{}' has all the words '{}'", printable(name), printable(case_words));
  return side;
}

ExitCode compare_and_publish(const CompareOptions& options) {
  DashboardOptions page{.rules = gate_rules(options.rules),
                        .commit_url = commit_url_prefix(options.commit_url)};
  std::vector<StoredRun> runs = runs_by_time(options.runs);
  const auto [a, b] = options.runs.empty()
                          ? std::array{read_side(options.a, runs), read_side(options.b, runs)}
                          : sides_named(options.a, options.b, runs);
  // The page completes the devices of its own copy, and needs the names that they reported.
  std::vector<StoredRun> as_stored = options.out.empty() ? std::vector<StoredRun>() : runs;
  const Hardware hardware = load_hardware();
  complete_devices(runs, hardware);
  const SideToCompare side_a = results_of_side(options.a, a, runs, options.case_words);
  const SideToCompare side_b = results_of_side(options.b, b, runs, options.case_words);
  const TwoWayComparison& comparison =
      page.comparison.emplace(compare_sides(runs, side_a, side_b, page.rules.slowdown.process_noise));

  fmt::print("{}", comparison_text(comparison, options.verbose));
  if (!options.markdown.empty()) write_file_atomically(options.markdown, comparison_markdown(comparison));
  if (!options.out.empty())
    write_page(options.out, make_dashboard(std::move(as_stored), hardware, page).html);
  return comparison.has_common_point() ? ExitCode::Passed : ExitCode::NothingChecked;
}

}  // namespace

ExitCode run_compare(CompareOptions options) {
  options.runs.insert(options.runs.end(), options.more_runs.begin(), options.more_runs.end());
  if (options.markdown.empty()) return compare_and_publish(options);
  // Any JSON file below a folder of runs may be one of them.
  if (same_name(std::filesystem::path(options.markdown).extension().native(), ".json"))
    refuse("--markdown writes Markdown, and {} may be a run", options.markdown);
  prepare_markdown_file(options.markdown,
                        options.runs.empty() ? std::vector{options.a, options.b} : options.runs);
  try {
    return compare_and_publish(options);
  } catch (const InputError& error) {
    // Or an earlier comparison would be posted as this one.
    write_file_atomically(options.markdown,
                          "### moecheck compare could not run\n\n" + code_span(error.what()) + "\n");
    throw;
  }
}

}  // namespace moecheck
