#include "harness/ranks/mpirun.h"

#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "reference/core/names.h"

namespace moecheck {
namespace {

// Seeing these, mpirun would take itself for a rank, or spread over the nodes of a Slurm allocation.
std::vector<std::string> launcher_variables() {
  const bool nested = std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const bool of_a_rank = text.starts_with("PMI") && !text.starts_with("PMIX_MCA_");
    if (text.starts_with("SLURM_") || of_a_rank || (nested && text.starts_with("OMPI_")))
      names.emplace_back(text.substr(0, text.find('=')));
  }
  return names;
}

// The user's own OMPI_MCA_* variables win over them.
std::vector<std::pair<std::string, std::string>> mpi_defaults(int64_t ranks, const std::string& folder) {
  return {{"pml", "ob1"},  // with the next, shared memory and no listener in any rank
          {"btl", "self,vader"},
          {"oob_tcp_if_include", "lo"},
          {"plm", "isolated"},  // needs no ssh
          {"orte_tmpdir_base", folder},
          {"btl_vader_backing_directory", folder},
          {"btl_vader_single_copy_mechanism", "none"},  // containers forbid reading another process's memory
          {"orte_allowed_exit_without_sync", "1"},      // it is the harness that reports a lost worker
          {"mpi_yield_when_idle", ranks >= usable_cores() ? "1" : "0"}};
}

}  // namespace

std::optional<std::filesystem::path> find_mpirun() {
  const char* path = std::getenv("PATH");
  for (const std::filesystem::path folder : split_list(path != nullptr ? path : "", ':')) {
    // Other MPIs have an mpirun too, which Debian may prefer.
    if (access((folder / "ompi_info").c_str(), X_OK) != 0) continue;
    for (const char* name : {"mpirun.openmpi", "mpirun"}) {
      if (access((folder / name).c_str(), X_OK) == 0) return folder / name;
    }
  }
  return std::nullopt;
}

std::vector<std::string> mpirun_command(const std::filesystem::path& mpirun, int64_t ranks,
                                        const std::filesystem::path& folder, const std::string& preload,
                                        const std::vector<std::string>& program) {
  std::vector<std::string> words{"env"};
  const std::vector<std::string> hidden = launcher_variables();
  for (const std::string& name : hidden) words.insert(words.end(), {"-u", name});
  for (const auto& [parameter, value] : mpi_defaults(ranks, folder.string())) {
    const std::string name = "OMPI_MCA_" + parameter;
    if (std::getenv(name.c_str()) == nullptr || std::ranges::count(hidden, name) > 0)
      words.push_back(fmt::format("{}={}", name, value));
  }
  const char* preloaded = std::getenv("LD_PRELOAD");
  words.insert(words.end(), {"LD_PRELOAD=" + preload, mpirun.string(), "-n", std::to_string(ranks),
                             "--oversubscribe", "--bind-to", "none"});
  if (geteuid() == 0) words.emplace_back("--allow-run-as-root");  // as in most CI containers
  words.insert(words.end(), {"env", fmt::format("LD_PRELOAD={}", preloaded != nullptr ? preloaded : "")});
  words.insert(words.end(), program.begin(), program.end());
  return words;
}

int64_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : sysconf(_SC_NPROCESSORS_ONLN);
}

}  // namespace moecheck
