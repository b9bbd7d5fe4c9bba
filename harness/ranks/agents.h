#pragma once

#include <filesystem>
#include <list>
#include <memory>

#include "harness/backend/process_group.h"
#include "harness/exit_code.h"
#include "harness/ranks/agent_channel.h"
#include "harness/ranks/swept_folder.h"

namespace moecheck {

// One agent for each rank, and what was started to get them. These throw CallFailed if a rank does not come.
class Agents {
 public:
  static std::unique_ptr<Agents> under_mpirun(const std::filesystem::path& mpirun, int64_t ranks,
                                              double seconds);
  static std::unique_ptr<Agents> as_children(int64_t ranks, double seconds);
  // The other tasks of the launcher that started this process are the ranks from 1 on.
  static std::unique_ptr<Agents> among_tasks(const std::string& address, int64_t ranks, double seconds);

  Agents(const std::string& address, int64_t ranks);
  // Ends their workers too.
  ~Agents();
  Agents(const Agents&) = delete;
  Agents& operator=(const Agents&) = delete;

  AgentChannel& channel(int64_t rank) { return channels_.at(rank); }
  // Whether the launcher has bound that rank to a device, by hiding the others.
  bool is_bound(int64_t rank) const { return bound_.at(rank); }
  // The code that they exit with, once this object is gone.
  void dismiss(ExitCode code);

 private:
  void spawn(const std::vector<std::string>& command);
  void gather(double seconds);
  [[noreturn]] void give_up(const std::string& reason) const;

  std::string address_;
  Descriptor listener_;
  Descriptor output_;                  // of what was spawned
  std::optional<SweptFolder> folder_;  // of mpirun's files
  std::list<ProcessGroup> spawned_;
  std::vector<AgentChannel> channels_;
  std::vector<bool> bound_;
  bool dismissed_ = false;
};

// An anonymous file that may grow, and the path by which other processes of this user can open one.
Descriptor create_scratch_file();
std::string path_of(const Descriptor& file);

}  // namespace moecheck
