#include "harness/ranks/swept_folder.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "harness/backend/call_failed.h"
#include "harness/backend/process_group.h"

namespace moecheck {
namespace {

// The sweeper runs in a process group of its own, which Ctrl-C does not reach. Returns 0 if there is no
// shell.
pid_t start_sweeper(const Descriptor& lifeline, std::string folder) {
  std::array<std::string, 3> words{
      "sh", "-c", R"(trap '' HUP INT TERM; exec >/dev/null 2>&1; read -r _; rm -rf -- "$0")"};
  const std::array<char*, 5> arguments{words[0].data(), words[1].data(), words[2].data(), folder.data(),
                                       nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, lifeline.get(), STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t sweeper = 0;
  const int error = posix_spawn(&sweeper, "/bin/sh", &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error == 0 ? sweeper : 0;
}

}  // namespace

SweptFolder::SweptFolder() {
  std::error_code unusable;
  const std::filesystem::path parent = std::filesystem::temp_directory_path(unusable);
  std::string name = std::filesystem::absolute((unusable ? "/tmp" : parent) / "moecheck-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr)
    fail_to_start(fmt::format("cannot create {}: {}", name, std::strerror(errno)));
  path_ = name;
  Pipe lifeline = create_pipe();
  sweeper_ = start_sweeper(lifeline.read_end, name);
  lifeline_ = std::move(lifeline.write_end);
}

SweptFolder::~SweptFolder() {
  std::error_code gone;
  std::filesystem::remove_all(path_, gone);
  lifeline_ = Descriptor();
  if (sweeper_ != 0) waitpid(sweeper_, nullptr, 0);
}

}  // namespace moecheck
