#include "harness/nightly/slurm.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "harness/nightly/child.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr const char* kConclusionLog = "slurm-conclude.log";

std::string job_name(const Night& night) { return "moecheck-" + night.name(); }

// The job's number, unless Slurm refuses it.
std::optional<std::string> submit(const Night& night, const std::string& log, Words step,
                                  const Words& options) {
  std::string log_pattern;
  for (const char c : night.logs().string()) log_pattern.append(c == '%' ? 2 : 1, c);
  step.insert(step.begin(), {"exec", night.settings().program, "nightly", night.folder().string(), "--step"});
  Words command{"sbatch"};
  std::ranges::copy(night.arguments("sbatch"), std::back_inserter(command));
  command.insert(command.end(), {"--parsable", "--job-name", job_name(night), "--open-mode", "append",
                                 "--output", log_pattern + "/" + log, "--wrap", shell_command(step)});
  command.insert(command.end(), options.begin(), options.end());
  const std::optional<Words> printed = lines_printed_by(command, Complaints::Shown);
  if (!printed || printed->empty()) return std::nullopt;
  return printed->back().substr(0, printed->back().find(';'));
}

// Asks ever less often, and outlasts a controller's restart. Returns whether the jobs were seen to end.
bool await_jobs(const Night& night) {
  constexpr int kMostFailures = 20;
  double waited = 0;
  for (int failures = 0; failures < kMostFailures;) {
    const double pause = std::min(1 + waited / 20, 30.0);
    sleep_unless_stopped(pause);
    waited += pause;
    const std::optional<Words> left = slurm_jobs_of(night);
    if (left && left->empty()) return true;
    failures = left ? 0 : failures + 1;
  }
  return false;
}

void give_up(const Night& night, const std::string& reason) {
  night.write_summary(false, {reason});
  fmt::print("{}\n", reason);
}

}  // namespace

std::optional<Words> slurm_jobs_of(const Night& night) {
  return lines_printed_by({"squeue", "--all", "--noheader", "--format", "%i", "--name", job_name(night)},
                          Complaints::Shown);
}

void cancel_slurm_jobs(const Night& night) {
  lines_printed_by({"scancel", "--name", job_name(night)}, Complaints::Shown);
}

// The last job follows the array however that ends, and needs no GPU.
void run_on_slurm(const Night& night, bool accept) {
  const NightSettings& settings = night.settings();
  std::filesystem::remove(night.logs() / kConclusionLog);
  Words after;
  if (exists(night.shards())) {
    Words options{"--array", fmt::format("0-{}", settings.shards - 1)};
    if (settings.gres != "none") options.insert(options.end(), {"--gres", settings.gres});
    const std::optional<std::string> array = submit(night, "slurm-task-%a.log", {"task"}, options);
    if (!array) return give_up(night, "Slurm refused the array.");
    fmt::print("== Slurm array {}, of {}; logs are in {}\n", *array, counted(settings.shards, "task"),
               plain_text(night.logs().string()));
    std::fflush(stdout);
    after = {"--dependency", "afterany:" + *array};
  }
  if (!submit(night, kConclusionLog, accept ? Words{"conclude", "--accept"} : Words{"conclude"}, after))
    return give_up(night, "Slurm refused the job that merges. When the array has ended, use --resume.");
  if (!await_jobs(night)) fmt::print("Slurm no longer answers. Its jobs may still finish the night.\n");
  std::ifstream log(night.logs() / kConclusionLog);
  for (std::string line; std::getline(log, line);) fmt::print("{}\n", plain_text(line));
}

}  // namespace moecheck
