#include "harness/backend/process_group.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include "harness/backend/call_failed.h"
#include "harness/backend/locate.h"
#include "harness/backend/protocol/messages.h"

namespace moecheck {
namespace {

struct Redirect {
  int from;
  int to;
};

std::vector<std::string> environment_with(const std::vector<std::string>& added) {
  std::vector<std::string> entries = added;
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string_view entry = *inherited;
    const auto replaces = [&](const std::string& ours) {
      return ours.starts_with(entry.substr(0, entry.find('=') + 1));
    };
    if (std::ranges::none_of(added, replaces)) entries.emplace_back(entry);
  }
  return entries;
}

[[noreturn]] void fail_to_run(const std::string& program, int error) {
  fail_to_start(fmt::format("cannot run {}: {}", program, std::strerror(error)));
}

// The child leads a process group of its own, which Ctrl-C at the terminal does not reach.
pid_t spawn(const std::vector<std::string>& command, const std::vector<std::string>& environment,
            std::initializer_list<Redirect> redirects) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const Redirect& redirect : redirects)
    posix_spawn_file_actions_adddup2(&actions, redirect.from, redirect.to);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int error = posix_spawnp(&child, command.at(0).c_str(), &actions, &attributes,
                                 c_strings(command).data(), c_strings(environment_with(environment)).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail_to_run(command[0], error);
  return child;
}

// A process stuck in a driver can outlast SIGKILL, and must not take the run with it.
void reap(pid_t child) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (waitpid(child, nullptr, WNOHANG) == 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

std::vector<char*> c_strings(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = const_cast<char*>(words[i].c_str());
  return pointers;
}

Pipe create_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot create a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

ProcessGroup::ProcessGroup(const std::vector<std::string>& command,
                           const std::vector<std::string>& environment, const Descriptor& output,
                           const Descriptor& socket) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("cannot create a socket");
  }
  lifeline_ = Descriptor(ends[0]);
  std::vector<std::string> supervised{worker_program().string(), "supervise"};
  supervised.insert(supervised.end(), command.begin(), command.end());
  supervisor_ = spawn(supervised, environment,
                      {{Descriptor(ends[1]).get(), STDIN_FILENO},
                       {output.get(), STDOUT_FILENO},
                       {output.get(), STDERR_FILENO},
                       {socket.get(), kWorkerSocket}});
  if (TEMP_FAILURE_RETRY(recv(lifeline_.get(), &worker_, sizeof(worker_), 0)) > 0 && worker_ < 0) {
    end();
    fail_to_run(command.at(0), -worker_);
  }
}

ProcessGroup::~ProcessGroup() { end(); }

void ProcessGroup::end() {
  shutdown(lifeline_.get(), SHUT_RDWR);
  reap(supervisor_);
}

std::optional<cause::ProcessEnding> ProcessGroup::ending() const {
  int status = 0;
  const ssize_t count = recv(lifeline_.get(), &status, sizeof(status), MSG_PEEK | MSG_DONTWAIT);
  if (count < 0) return std::nullopt;
  using How = cause::ProcessEnding::How;
  if (count == 0) return {{How::WithSupervisor}};
  if (WIFEXITED(status)) return {{How::Exited, WEXITSTATUS(status)}};
  return {{How::Killed, WTERMSIG(status)}};
}

}  // namespace moecheck
