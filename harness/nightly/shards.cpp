#include "harness/nightly/shards.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <set>

#include "cases/files/atomic_file.h"
#include "harness/nightly/child.h"
#include "harness/nightly/gpus.h"
#include "reference/core/parallel.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kLogLinesShown = 5;

std::filesystem::path exit_file(const Night& night, const std::string& name) {
  return night.shards() / (name + ".exit");
}
std::filesystem::path intruders_file(const Night& night) { return night.logs() / "other-gpu-processes"; }

class RunningShard {
 public:
  RunningShard(const Night& night, const std::string& kind, int64_t index, const Words& more)
      : night_(night), name_(shard_name(kind, index)), log_(night.logs() / (name_ + ".log")) {
    const NightSettings& settings = night.settings();
    Words command{settings.program, kind};
    std::ranges::copy(night.arguments(kind), std::back_inserter(command));
    for (const std::string& backend : settings.backends)
      command.insert(command.end(), {"--backend", backend});
    if (!settings.label.empty()) command.push_back("--label=" + settings.label);
    // --resume also serves a task that Slurm requeues.
    command.insert(command.end(), {"--shard", fmt::format("{}/{}", index, settings.shards), "--resume",
                                   "--out", (night.shards() / name_).string()});
    command.insert(command.end(), more.begin(), more.end());
    std::filesystem::remove(exit_file(night, name_));
    child_ = std::make_unique<Child>(command, log_);
  }

  void await() {
    const int code = child_->wait();
    write_file_atomically(exit_file(night_, name_), fmt::format("{}\n", code));
    if (has_finished(code)) return;
    std::list<std::string> last;
    std::ifstream log(log_);
    for (std::string line; std::getline(log, line);) {
      last.push_back(line);
      if (last.size() > kLogLinesShown) last.pop_front();
    }
    for (const std::string& line : last) fmt::print("{}: {}\n", name_, plain_text(line));
  }

 private:
  const Night& night_;
  std::string name_;
  std::filesystem::path log_;
  std::unique_ptr<Child> child_;
};

void note_other_gpu_work(const Night& night) {
  for (const std::string& process : processes_on_gpus(night.settings().shards))
    std::ofstream(intruders_file(night), std::ios::app) << process << '\n';
}

}  // namespace

std::string shard_name(const std::string& kind, int64_t index) { return fmt::format("{}-{}", kind, index); }

// One kind at a time, so that nothing else of ours runs while a GPU is timed.
void run_shards_here(const Night& night) {
  const int64_t count = night.settings().shards;
  for (const std::string& kind : night.settings().kinds) {
    fmt::print("== {}, on {}; logs are in {}\n", kind, counted(count, "device"),
               plain_text(night.logs().string()));
    if (kind == "bench") note_other_gpu_work(night);
    const bool has_threads = std::ranges::any_of(
        night.arguments(kind), [](const std::string& word) { return word.starts_with("--threads"); });
    std::list<RunningShard> running;
    for (int64_t index = 0; index < count; ++index) {
      Words more{"--device", std::to_string(index)};
      if (!has_threads)
        more.insert(more.end(), {"--threads", std::to_string(ceil_div(thread_count(), count))});
      running.emplace_back(night, kind, index, more);
    }
    for (RunningShard& shard : running) shard.await();
    if (kind == "bench") note_other_gpu_work(night);
  }
}

void run_shard_as_task(const Night& night, int64_t index) {
  for (const std::string& kind : night.settings().kinds) RunningShard(night, kind, index, {}).await();
}

std::optional<int> exit_code_of_shard(const Night& night, const std::string& kind, int64_t index) {
  int code = 0;
  return std::ifstream(exit_file(night, shard_name(kind, index))) >> code ? std::optional(code)
                                                                          : std::nullopt;
}

Words other_gpu_processes(const Night& night) {
  std::set<std::string> processes;
  std::ifstream file(intruders_file(night));
  for (std::string process; file >> process;) processes.insert(process);
  return {processes.begin(), processes.end()};
}

}  // namespace moecheck
