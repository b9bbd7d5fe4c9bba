#include "harness/worker/process_group.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "harness/worker/call_failed.h"
#include "harness/worker/locate.h"
#include "harness/worker/protocol/messages.h"

namespace moecheck {
namespace {

struct Redirect {
  int from;
  int to;
};

std::vector<char*> c_strings(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = const_cast<char*>(words[i].c_str());
  return pointers;
}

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
  if (error != 0) {
    throw CallFailed(Status::Crash, fmt::format("cannot run {}: {}", command[0], std::strerror(error)));
  }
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

std::string signal_name(int number) {
  struct Known {
    int number;
    std::string_view name;
  };
  constexpr std::array<Known, 9> kKnown{{{SIGSEGV, "SIGSEGV"},
                                         {SIGABRT, "SIGABRT"},
                                         {SIGBUS, "SIGBUS"},
                                         {SIGFPE, "SIGFPE"},
                                         {SIGILL, "SIGILL"},
                                         {SIGTRAP, "SIGTRAP"},
                                         {SIGTERM, "SIGTERM"},
                                         {SIGPIPE, "SIGPIPE"},
                                         {SIGINT, "SIGINT"}}};
  if (number == SIGKILL) return "SIGKILL (out of memory?)";
  const auto* known = std::ranges::find(kKnown, number, &Known::number);
  const std::string name =
      known != kKnown.end() ? std::string(known->name) : fmt::format("signal {}", number);
  return fmt::format("{} ({})", name, strsignal(number));
}

}  // namespace

Pipe create_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot create a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

ProcessGroup::ProcessGroup(const std::vector<std::string>& command,
                           const std::vector<std::string>& environment, const Descriptor& output,
                           const Descriptor& socket) {
  const Descriptor null(open("/dev/null", O_RDWR | O_CLOEXEC));
  if (!null) throw_errno("/dev/null");
  Pipe lifeline = create_pipe();
  leader_ = spawn(command, environment,
                  {{null.get(), STDIN_FILENO},
                   {output.get(), STDOUT_FILENO},
                   {output.get(), STDERR_FILENO},
                   {socket.get(), kWorkerSocket}});
  // When memory runs out, the kernel should pick the worker and not the harness.
  std::ofstream(fmt::format("/proc/{}/oom_score_adj", leader_)) << 1000;
  try {
    watchdog_ = spawn(
        {worker_program().string(), "watch", std::to_string(leader_)}, {},
        {{lifeline.read_end.get(), STDIN_FILENO}, {null.get(), STDOUT_FILENO}, {null.get(), STDERR_FILENO}});
  } catch (const CallFailed&) {
    end();
    throw;
  }
  lifeline_ = std::move(lifeline.write_end);
}

ProcessGroup::~ProcessGroup() { end(); }

// The leader is reaped last, so that its number cannot pass to another process while it is still signalled.
void ProcessGroup::end() {
  kill(-leader_, SIGKILL);
  kill(leader_, SIGKILL);
  lifeline_ = Descriptor();
  if (watchdog_ != 0) reap(watchdog_);
  reap(leader_);
}

std::optional<std::string> ProcessGroup::ending() const {
  siginfo_t info{};
  if (waitid(P_PID, leader_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return "ended";
  if (info.si_pid == 0) return std::nullopt;
  if (info.si_code == CLD_EXITED) return fmt::format("exited with code {}", info.si_status);
  return "was killed by " + signal_name(info.si_status);
}

}  // namespace moecheck
