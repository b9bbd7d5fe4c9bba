#include "harness/backend/worker/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "harness/backend/protocol/files.h"
#include "harness/backend/protocol/messages.h"

namespace moecheck {
namespace {

void tell_harness(int number) { send(STDIN_FILENO, &number, sizeof(number), MSG_NOSIGNAL); }

// Returns only if the command cannot run.
void become_worker(char** command, pid_t supervisor) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != supervisor) return;
  setpgid(0, 0);  // so that a backend which signals its group misses the supervisor
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  // When memory runs out, the kernel should pick the worker and not the harness.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  if (dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) == STDIN_FILENO)
    execvp(command[0], command);
}

pid_t start_worker(char** command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("cannot create a pipe");
  const pid_t supervisor = getpid();
  const pid_t worker = fork();
  if (worker < 0) throw_errno("cannot start a process");
  int error = 0;
  if (worker == 0) {
    become_worker(command, supervisor);
    error = errno;
    _exit(write(ends[1], &error, sizeof(error)) < 0 ? 126 : 127);
  }
  // The harness learns of the worker's end when these close, so only the worker may hold them.
  for (const int theirs : {ends[1], STDOUT_FILENO, STDERR_FILENO, kWorkerSocket}) close(theirs);
  tell_harness(read(Descriptor(ends[0]).get(), &error, sizeof(error)) > 0 ? -error : worker);
  return worker;
}

// LLVM's and Intel's OpenMP runtimes leave this behind in a process that is killed.
void remove_openmp_registration(pid_t ended) {
  shm_unlink(("/__KMP_REGISTERED_LIB_" + std::to_string(ended) + "_" + std::to_string(getuid())).c_str());
}

class Children {
 public:
  explicit Children(pid_t worker) : worker_(worker) {}

  // False once there is none.
  bool reap() {
    int status = 0;
    pid_t ended = 0;
    while ((ended = waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
      remove_openmp_registration(ended);
      if (ended != worker_) continue;
      tell_harness(status);
      worker_ = 0;
    }
    return ended == 0;
  }

  // Only children are signalled: until they are reaped, their numbers cannot pass to other processes. Their
  // own children then become ours, for the next round.
  void kill_all(bool adopted_too) const {
    if (worker_ != 0) kill(-worker_, SIGKILL);
    if (worker_ != 0 && !adopted_too) return;
    std::error_code error;
    for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
         entry.increment(error)) {
      const auto process = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
      siginfo_t info{};
      const bool is_child =
          process > 0 && waitid(P_PID, process, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
      if (is_child) kill(process, SIGKILL);
    }
  }

 private:
  pid_t worker_;  // 0 once it is reaped
};

// Waits until a child ends, or for so long. True if it was told to stop instead.
bool wait_for_event(const Descriptor& signals, int lifeline, int milliseconds) {
  std::array<pollfd, 2> watched{{{signals.get(), POLLIN, 0}, {lifeline, POLLIN, 0}}};
  if (poll(watched.data(), watched.size(), milliseconds) <= 0) return false;
  signalfd_siginfo info{};
  return watched[1].revents != 0 ||
         (read(signals.get(), &info, sizeof(info)) > 0 && info.ssi_signo != SIGCHLD);
}

}  // namespace

void supervise(char** command) {
  sigset_t awaited;
  sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGTERM, SIGINT, SIGHUP}) sigaddset(&awaited, number);
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  const Descriptor signals(signalfd(-1, &awaited, SFD_CLOEXEC));
  if (!signals || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw_errno("cannot supervise a worker");

  Children children(start_worker(command));
  while (!wait_for_event(signals, STDIN_FILENO, -1)) children.reap();
  // A process that is stuck in a driver can outlast SIGKILL for good.
  constexpr int kMostRounds = 600;
  for (int round = 0; round < kMostRounds && children.reap(); ++round) {
    children.kill_all(round > 0);
    wait_for_event(signals, -1, 50);
  }
}

}  // namespace moecheck
