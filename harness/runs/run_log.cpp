#include "harness/runs/run_log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/recorded_case.h"
#include "harness/store/run_store.h"
#include "harness/version.h"
#include "reference/core/error.h"
#include "reports/command_words.h"
#include "reports/console.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostResultsShown = 100;
constexpr double kMostBytesKept = 64e6;
constexpr double kMostBytesKeptInAll = 1e9;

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

}  // namespace

RunLog::RunLog(const LogOptions& options, StoredRun request)
    : verbose_(options.verbose), shows_each_failure_(options.verbose), run_(std::move(request)) {
  run_.version = version();
  run_.command = shell_command(options.words);
  run_.request = request_in(options.words);
  run_.label = plain_text(options.label);  // as it will be read back
  run_.started = utc_now();
  run_.host = host_name();
  run_.shard = options.shard.index;
  run_.shards = options.shard.count;
  for (const std::string& name : options.required) run_.required.push_back(scheme_label(find_scheme(name)));
  if (options.resume && options.out.empty()) refuse("--resume needs the run's folder: give it with --out");
  if (!options.out.empty()) store_ = std::make_unique<RunStore>(options.out, run_, options.resume);
}

RunLog::~RunLog() = default;

void RunLog::expect(int64_t results) {
  begin();
  verbose_ = verbose_ || results <= kMostResultsShown;
  shows_each_failure_ = shows_each_failure_ || results == 1;
  progress_.emplace(results);
}

void RunLog::begin() {
  if (!store_) return;
  store_->begin(run_);
  failure_bytes_ = store_->folder().failure_bytes();
  earlier_results_ = run_.results.size();
  if (run_.shards > 0) return;
  for (Result& result : run_.results) one_quantizer_.apply(result);
}

const Result* RunLog::earlier_result(int64_t order) const {
  const auto earlier = std::span(run_.results).first(earlier_results_);
  const auto found = std::ranges::lower_bound(earlier, order, {}, &Result::order);
  return found != earlier.end() && found->order == order ? &*found : nullptr;
}

void RunLog::announce(const std::string& work) {
  if (progress_) progress_->show(std::ssize(run_.results), work);
}

void RunLog::show(const std::string& text) {
  if (progress_) progress_->clear();
  fmt::print("{}", text);
  std::fflush(stdout);
}

void RunLog::add(std::vector<Result> results) {
  for (Result& result : results) {
    if (run_.shards == 0) one_quantizer_.apply(result);
    run_.results.push_back(result);
  }
  if (store_) store_->save_newest(run_, results.size());
  for (const Result& result : results) {
    if (!result.failed() && !result.measurement && !verbose_) continue;
    show(result.failed() && !shows_each_failure_ ? result_line(result) : result_text(result));
  }
}

void RunLog::add_unmet(const Unmet& unmet) {
  if (std::ranges::count(run_.unmet, unmet) == 0) run_.unmet.push_back(unmet);
  touch_header();
}

void RunLog::touch_header() {
  if (store_) store_->save_header_next();
}

std::optional<fs::path> RunLog::keep_case(int64_t order, const Case& test, const TensorMap& outputs,
                                          const Params& judged) {
  const Problem& problem = test.problem;
  const double bytes = expert_bytes(problem) + byte_size(types_of(problem.weights)) +
                       byte_size(types_of(problem.inputs)) + byte_size(types_of(outputs));
  if (!store_ || bytes > kMostBytesKept || failure_bytes_ + bytes > kMostBytesKeptInAll) return std::nullopt;
  failure_bytes_ += bytes;
  fs::path path = store_->folder().new_failure_file(order, ".safetensors");
  write_case_file(path, test, outputs, judged);
  return path;
}

void RunLog::keep_line(int64_t order, const std::string& line) {
  if (!store_) return;
  write_file_atomically(store_->folder().new_failure_file(order, ".json"),
                        fmt::format("{{\"format\": 1, \"cases\": [{}]}}\n", to_json_text(Json(line))));
}

void RunLog::keep_command(int64_t order, const std::string& command) {
  if (store_) write_file_atomically(store_->folder().new_failure_file(order, ".txt"), command + "\n");
}

ExitCode RunLog::finish() {
  progress_.reset();
  run_.complete = !is_cut_short_;
  conclude(run_);
  if (store_) store_->finish(run_);
  if (!shows_each_failure_ || count_failures(run_) > 1) fmt::print("{}", groups_text(run_));
  fmt::print("{}", summary_text(run_));
  if (run_.shards > 0) {
    fmt::print("This is shard {}/{}{}: 'moecheck merge' judges the whole run.\n", run_.shard, run_.shards,
               idle_ ? ", for which no case was left" : "");
  }
  if (store_) fmt::print("Report: {}\n", plain_text((store_->folder().path() / "report.html").string()));
  return idle_ && run_.unmet.empty() ? ExitCode::Passed : exit_code_of(run_);
}

}  // namespace moecheck
