#include "harness/check/run_log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/recorded_case.h"
#include "harness/version.h"
#include "reference/core/error.h"
#include "reference/formats/scheme.h"
#include "reports/console.h"
#include "reports/html.h"
#include "reports/junit.h"
#include "reports/results_json.h"
#include "reports/roofline.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostResultsShown = 100;
constexpr double kMostBytesKept = 64e6;
constexpr double kMostBytesKeptInAll = 1e9;
constexpr std::chrono::seconds kSaveInterval{5};
constexpr std::array<std::string_view, 5> kRunFiles{"results.json", "junit.xml", "report.html",
                                                    "roofline.svg", "failures"};

std::string utc_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

void make_room(const fs::path& out) {
  try {
    fs::create_directories(out);
    if (std::ranges::none_of(kRunFiles, [&](std::string_view name) { return fs::exists(out / name); }))
      return;
    fs::create_directories(out / "earlier");
    fs::path archive;
    for (int number = 1; archive.empty() || !fs::create_directory(archive); ++number)
      archive = out / "earlier" / std::to_string(number);
    for (const std::string_view name : kRunFiles) {
      if (fs::exists(out / name)) fs::rename(out / name, archive / name);
    }
    fmt::print("The earlier run is now in {}\n", plain_text(archive.string()));
  } catch (const fs::filesystem_error& error) {
    refuse("cannot write to {}: {}", out.string(), error.code().message());
  }
}

std::string scheme_label(const std::string& name) {
  const Scheme scheme = find_scheme(name);
  return std::string(scheme.name) + (scheme.fnuz ? "_fnuz" : "");
}

}  // namespace

RunLog::RunLog(LogOptions options)
    : options_(std::move(options)),
      run_{.version = std::string(version()),
           .command = options_.command,
           .started = utc_now(),
           .host = host_name()} {
  std::ranges::transform(options_.required, options_.required.begin(), scheme_label);
  if (options_.out.empty()) return;
  make_room(options_.out);
  write_results();
}

void RunLog::expect(int64_t results) {
  expected_ = results;
  progress_.emplace(results);
}

void RunLog::expect_many() { expected_ = kMostResultsShown + 1; }

void RunLog::announce(const std::string& work) {
  if (progress_) progress_->show(std::ssize(run_.results), work);
}

void RunLog::add(Result result) {
  if (is_failure(result.status) || result.measurement || options_.verbose || expected_ <= kMostResultsShown) {
    if (progress_) progress_->clear();
    fmt::print("{}", result_text(result));
    std::fflush(stdout);
  }
  run_.results.push_back(std::move(result));
  // What has finished survives a kill, marked as incomplete.
  if (const auto now = std::chrono::steady_clock::now();
      !options_.out.empty() && now - last_saved_ >= kSaveInterval) {
    write_results();
    last_saved_ = now;
  }
}

void RunLog::miss_backend(const std::string& name) {
  backend_missing_ = true;
  run_.unmet.push_back(name + " could not start");
}

std::optional<fs::path> RunLog::keep_case(const Case& test, const TensorMap& outputs) {
  const Problem& problem = test.problem;
  const double bytes = expert_bytes(problem) + byte_size(types_of(problem.weights)) +
                       byte_size(types_of(problem.inputs)) + byte_size(types_of(outputs));
  if (options_.out.empty() || bytes > kMostBytesKept || failure_bytes_ + bytes > kMostBytesKeptInAll)
    return std::nullopt;
  failure_bytes_ += bytes;
  fs::path path = next_failure_file(".safetensors");
  write_case_file(path, test, outputs);
  return path;
}

void RunLog::keep_line(const std::string& line) {
  if (options_.out.empty()) return;
  write_file_atomically(next_failure_file(".json"),
                        fmt::format("{{\"format\": 1, \"cases\": [{}]}}\n", to_json_text(Json{line})));
}

ExitCode RunLog::finish() {
  progress_.reset();
  run_.complete = true;
  note_unmet_requirements();
  fmt::print("{}", summary_text(run_));
  if (!options_.out.empty()) {
    write_results();
    write_file_atomically(options_.out / "junit.xml", junit_xml(run_));
    write_file_atomically(options_.out / "report.html", report_html(run_));
    // A picture of the accelerator, where there are several devices.
    std::string picture;
    for (const Device& device : run_.devices) {
      if (std::string plot = roofline_svg(run_, device);
          !plot.empty() && (picture.empty() || device.accelerator))
        picture = std::move(plot);
    }
    if (!picture.empty()) write_file_atomically(options_.out / "roofline.svg", picture);
    fmt::print("Report: {}\n", plain_text((options_.out / "report.html").string()));
  }
  if (count_failures(run_) > 0) return ExitCode::Failed;
  if (backend_missing_) return ExitCode::NothingChecked;
  if (!run_.unmet.empty()) return ExitCode::Failed;
  return count_status(run_, Status::Pass) == 0 ? ExitCode::NothingChecked : ExitCode::Passed;
}

fs::path RunLog::next_failure_file(std::string_view extension) {
  fs::create_directories(options_.out / "failures");
  return options_.out / "failures" / fmt::format("{:04}{}", ++failure_files_, extension);
}

void RunLog::write_results() const {
  write_file_atomically(options_.out / "results.json", results_json(run_));
}

void RunLog::note_unmet_requirements() {
  std::vector<std::string>& unmet = run_.unmet;
  for (const BackendRecord& backend : run_.backends) {
    if (!backend.problem.empty()) continue;
    for (const std::string& scheme : options_.required) {
      std::map<Status, int64_t> counts;
      for (const Result& result : run_.results) {
        if (result.backend == backend.name && result.scheme == scheme)
          ++counts[is_failure(result.status) ? Status::Pass : result.status];
      }
      if (counts[Status::Unsupported] > 0) {
        unmet.push_back(fmt::format("{} is required, and {} did not take {}", scheme, backend.name,
                                    counted(counts[Status::Unsupported], "case")));
      } else if (counts[Status::Pass] == 0) {
        unmet.push_back(fmt::format("{} is required, and no case of it ran on {}", scheme, backend.name));
      }
    }
  }
}

}  // namespace moecheck
