// `moecheck nightly`.
#pragma once

#include <optional>

#include "harness/exit_code.h"
#include "harness/nightly/night.h"

namespace moecheck {

struct NightlyOptions {
  std::string history;
  Words backends;
  std::map<std::string, std::string> arguments;  // those given for check, fuzz, bench, gate and sbatch
  std::optional<std::string> label;
  std::optional<int64_t> gpus;
  std::optional<int64_t> slurm;
  std::optional<std::string> gres;
  bool accept = false;
  bool resume = false;
  std::string step;  // "task" or "conclude" in a Slurm job, whose `history` is the night's own folder
};

ExitCode run_nightly(const NightlyOptions& options);

}  // namespace moecheck
