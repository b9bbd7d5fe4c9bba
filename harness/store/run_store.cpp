#include "harness/store/run_store.h"

#include <algorithm>

#include "harness/backend/code_hash.h"
#include "harness/store/run_file.h"
#include "harness/store/same_request.h"
#include "reference/core/error.h"
#include "reports/results_json.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// results.json is saved this often, for readers that know nothing of the journal, and against a crash of the
// machine.
constexpr std::chrono::seconds kSaveInterval{5};
// A save rewrites every result, so a long run would otherwise do little else.
constexpr int kWorkPerSave = 20;

// A worker loads some of its code only at its first call, so the earlier run's files are read again. Compiled
// kernels come and go with their caches; any other file that is gone, or is new, is a change.
std::optional<std::string> changed_code(const BackendRecord& before, const BackendRecord& now) {
  const auto is_library = [](const std::string& path) {
    return path.ends_with(".so") || path.find(".so.") != std::string::npos;
  };
  for (const auto& [path, hash] : before.loaded) {
    const std::string today = code_hash(path);
    if (today != hash && !(today.empty() && is_library(path))) return path;
  }
  for (const auto& [path, hash] : now.loaded) {
    if (!before.loaded.contains(path) && !is_library(path)) return path;
  }
  return std::nullopt;
}

}  // namespace

RunStore::RunStore(const std::filesystem::path& folder, const StoredRun& run, bool resume) : folder_(folder) {
  if (resume && exists(folder_.results_file())) {
    StoredRun earlier = read_run(folder);
    if (const auto difference = other_request(run, earlier)) refuse_resuming(*difference);
    if (earlier.shard != run.shard)
      refuse_resuming(fmt::format("it is shard {}/{}", earlier.shard, earlier.shards));
    if (!earlier.results.empty()) earlier_ = std::move(earlier);
  }
  if (!earlier_) {
    folder_.set_earlier_run_aside();
    folder_.write_results(run);
  }
  interruption_.emplace([this] { report_interruption(); });
}

void RunStore::begin(StoredRun& run) {
  const auto deferred = interruption_->defer();
  if (earlier_) take_over(run, *std::exchange(earlier_, std::nullopt));
  if (run.complete) return;
  folder_.write_results(run);
  journal_.emplace(journal_beside(folder_.results_file()), run.results);
}

void RunStore::take_over(StoredRun& run, StoredRun earlier) const {
  run = parse_results(results_json(run));  // so that text which is not UTF-8 compares as it was stored
  if (const auto difference = other_backends(run, earlier)) refuse_resuming(*difference);
  for (const Device& device : run.devices) {
    const auto same = std::ranges::find(earlier.devices, device.name, &Device::name);
    if (same == earlier.devices.end() || same->driver != device.driver)
      refuse_resuming(fmt::format("it did not run on {} with driver '{}'", device.name, device.driver));
  }
  for (BackendRecord& backend : run.backends) {
    const auto before = std::ranges::find(earlier.backends, backend.name, &BackendRecord::name);
    if (before == earlier.backends.end() || !backend.problem.empty()) continue;
    if (before->loaded.empty() && !backend.loaded.empty())
      refuse_resuming(fmt::format("it does not say which code {} loaded", backend.name));
    if (const std::optional<std::string> path = changed_code(*before, backend))
      refuse_resuming(fmt::format("it ran another build of {}: {} has changed", backend.name, *path));
    backend.loaded.merge(before->loaded);
    backend.device = before->device;
  }
  std::ranges::copy_if(earlier.unmet, std::back_inserter(run.unmet), [](const Unmet& unmet) {
    return unmet.kind == UnmetKind::GaveUp || unmet.kind == UnmetKind::CodeChanged;
  });
  add_host(earlier, run.host);
  run.host = earlier.host;
  run.started = earlier.started;
  run.command = earlier.command;
  run.complete = earlier.complete;
  run.devices = std::move(earlier.devices);
  run.results = std::move(earlier.results);
  std::ranges::stable_sort(run.results, {}, &Result::order);
  fmt::print("Resuming after {}\n", counted(std::ssize(run.results), "result"));
}

void RunStore::save_newest(const StoredRun& run, size_t count) {
  const auto deferred = interruption_->defer();
  journal_.value().append(std::span(run.results).last(count));
  // The first time too: ceilings are measured after begin().
  const Clock::time_point start = Clock::now();
  if (start < next_save_) return;
  folder_.write_results(run);
  const Clock::time_point end = Clock::now();
  next_save_ = end + std::max<Clock::duration>(kSaveInterval, kWorkPerSave * (end - start));
}

void RunStore::finish(const StoredRun& run) {
  const auto deferred = interruption_->defer();
  journal_.reset();
  folder_.write_reports(run);
}

// From the files, since the run in memory is the other thread's.
void RunStore::report_interruption() const {
  const StoredRun run = read_run(folder_.path());
  if (run.complete) return;
  folder_.write_reports(run);
  fmt::print(stderr,
             "\nmoecheck: stopped with {} in {}. The same command with --resume goes on from there.\n",
             counted(std::ssize(run.results), "result"), plain_text(folder_.path().string()));
}

void RunStore::refuse_resuming(const std::string& reason) const {
  refuse("cannot resume the run in {}: {}\nWithout --resume, it is moved to {} and a new one starts.",
         folder_.path().string(), reason, (folder_.path() / "earlier").string());
}

}  // namespace moecheck
