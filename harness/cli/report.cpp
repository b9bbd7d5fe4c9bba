#include "harness/cli/report.h"

#include <algorithm>

#include "cases/files/atomic_file.h"
#include "harness/ceilings/calculated_floors.h"
#include "harness/runs/find_runs.h"
#include "harness/store/hardware_file.h"
#include "harness/store/run_file.h"
#include "harness/store/set_aside.h"
#include "reference/core/error.h"
#include "reports/console.h"
#include "reports/dashboard/dashboard.h"
#include "reports/exports/exports.h"
#include "reports/text.h"

namespace moecheck {
namespace {

void check_report_options(const ReportOptions& options) {
  if (options.runs.empty() && options.archs.empty())
    refuse("give the runs to report on, or --arch for the floors of a device");
  const Selection& selection = options.selection;
  if (options.archs.empty() &&
      (!selection.models.empty() || !selection.schemes.empty() || !selection.tokens.empty() || selection.tp ||
       selection.ep || !selection.keys.empty()))
    refuse(
        "--model, --scheme, --tokens, --tp, --ep and --set choose the floors of --arch, which was not given");
}

void write_beside_earlier(const std::filesystem::path& file, const std::string& text) {
  std::error_code unusable;
  const bool is_there = is_regular_file(file, unusable) && file_size(file, unusable) == text.size() &&
                        std::ranges::equal(map_file(file).bytes(), std::as_bytes(std::span(text)));
  if (is_there) return;
  set_aside(file);
  write_file_atomically(file, text);
}

void write_exports(const std::filesystem::path& out, const Dashboard& dashboard) {
  write_beside_earlier(out / "benchmark.json", benchmark_json(dashboard.current));
  write_beside_earlier(out / "results.csv", results_csv(dashboard.current));
  write_beside_earlier(out / "metrics.txt", open_metrics(dashboard.current));
  fmt::print("Beside it: benchmark.json, results.csv, metrics.txt\n");
}

// Runs that were accepted at some time count as baselines only while none is named.
void mark_baselines(std::vector<StoredRun>& runs, const std::vector<std::string>& baselines) {
  if (baselines.empty()) return;
  for (StoredRun& run : runs) run.accepted = false;
  std::vector<size_t> places;
  for (const std::string& path : baselines) {
    StoredRun baseline = read_run(path);
    baseline.accepted = false;
    places.push_back(std::ranges::find(runs, baseline) - runs.begin());
    if (places.back() == runs.size()) runs.push_back(std::move(baseline));
  }
  for (const size_t place : places) runs[place].accepted = true;
}

}  // namespace

void write_page(const std::filesystem::path& folder, const std::string& html) {
  std::error_code error;
  create_directories(folder, error);
  if (error) refuse("cannot write to {}: {}", folder.string(), error.message());
  write_beside_earlier(folder / "report.html", html);
  fmt::print("Report: {}\n", plain_text((folder / "report.html").string()));
}

ExitCode run_report(const ReportOptions& options) {
  check_report_options(options);
  const Hardware hardware = load_hardware(options.hardware);
  const DashboardOptions page{.calculated = calculate_floors(options.archs, options.selection, hardware),
                              .rules = gate_rules(options.rules),
                              .commit_url = commit_url_prefix(options.commit_url),
                              .baselines_were_named = !options.baselines.empty()};
  std::vector<StoredRun> runs = find_runs(options.runs);
  mark_baselines(runs, options.baselines);
  for (const CalculatedFloors& floors : page.calculated) fmt::print("{}\n", floors_text(floors));
  const int64_t count = std::ssize(runs);
  if (count == 0 && options.out.empty()) return ExitCode::Passed;

  const Dashboard dashboard = make_dashboard(std::move(runs), hardware, page);
  if (count > 0) fmt::print("{}. {}.\n", counted(count, "run"), dashboard.headline);
  if (options.matrix) fmt::print("{}", kernels_text(dashboard.current));
  if (options.matrix && options.out.empty()) return ExitCode::Passed;
  const std::filesystem::path out = options.out.empty() ? "moecheck-report" : options.out;
  write_page(out, dashboard.html);
  if (count > 0) write_exports(out, dashboard);
  return ExitCode::Passed;
}

}  // namespace moecheck
