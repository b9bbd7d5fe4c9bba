#include "harness/ranks/tasks.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "harness/backend/call_failed.h"
#include "harness/ranks/agent.h"
#include "harness/ranks/agents.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

// The environment variables by which a launcher tells each task its place.
struct Launcher {
  const char* name;
  const char* sign;  // is set under this launcher
  const char* rank;
  const char* tasks;
  const char* tasks_here;  // on this host
  const char* job;         // a list, which sets its tasks apart from any others on the host
};

// The innermost first: srun may start either of the others.
constexpr std::array<Launcher, 3> kLaunchers{{
    {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
     "MASTER_PORT,TORCHELASTIC_RESTART_COUNT,TORCHELASTIC_RUN_ID"},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    // The last is such as "4" on one node, and "2(x2)" on two.
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE",
     "SLURM_JOB_ID,SLURM_STEP_ID"},
}};

std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

int64_t number_from(const Launcher& launcher, const char* name) {
  const std::string text = variable(name);
  int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  if (number < 0) refuse("under {}, {} must be a number, not '{}'", launcher.name, name, text);
  return number;
}

// A single task is free to start ranks of its own.
const Launcher* find_launcher() {
  for (const Launcher& launcher : kLaunchers) {
    if (!variable(launcher.sign).empty())
      return number_from(launcher, launcher.tasks) > 1 ? &launcher : nullptr;
  }
  return nullptr;
}

// Lasts until the process exits. The other tasks end with it, and a launcher may then kill this one.
std::unique_ptr<Agents>& joined_tasks() {
  static std::unique_ptr<Agents> agents;
  return agents;
}

}  // namespace

ExitCode run_among_tasks(std::optional<int64_t> ranks, double start_seconds,
                         const std::function<ExitCode()>& command) {
  const Launcher* launcher = ranks ? find_launcher() : nullptr;
  if (launcher == nullptr) return command();
  const int64_t tasks = number_from(*launcher, launcher->tasks);
  if (tasks != *ranks)
    refuse("{} started {} tasks, and --ranks is {}; start one task, or one for each rank", launcher->name,
           tasks, *ranks);
  if (number_from(*launcher, launcher->tasks_here) != tasks)
    refuse("{} put its tasks on several hosts, and all ranks must be on one", launcher->name);
  std::string address = launcher->name;
  for (const std::string& name : split_list(launcher->job)) address.append("/").append(variable(name));
  if (const int64_t rank = number_from(*launcher, launcher->rank); rank > 0)
    return serve_rank(address, rank, start_seconds);

  try {
    joined_tasks() = Agents::among_tasks(address, tasks, start_seconds);
  } catch (const CallFailed& failure) {
    refuse("under {}, {}", launcher->name, failure.what());
  }
  // What stands if the command throws.
  joined_tasks()->dismiss(ExitCode::BadInput);
  const ExitCode code = command();
  std::fflush(stdout);
  joined_tasks()->dismiss(code);
  return code;
}

Agents* launcher_tasks() { return joined_tasks().get(); }

}  // namespace moecheck
