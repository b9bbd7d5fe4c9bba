#include "harness/nightly/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include "harness/backend/process_group.h"
#include "reference/core/names.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr int kNotStarted = 127;
constexpr std::chrono::milliseconds kPause(10);

volatile std::sig_atomic_t stop_asked = 0;

void pause_unless_stopped() {
  if (stop_asked != 0) {
    stop_asked = 0;  // so that what cleans up can wait too
    throw NightStopped();
  }
  std::this_thread::sleep_for(kPause);
}

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int /*number*/) { stop_asked = 1; });
}

void sleep_unless_stopped(double seconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (std::chrono::steady_clock::now() < end) pause_unless_stopped();
}

Child::Child(const Words& command, const std::filesystem::path& log) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (!log.empty()) {
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_APPEND,
                                     0666);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }
  std::fflush(stdout);
  if (posix_spawnp(&process_, command.at(0).c_str(), &actions, nullptr, c_strings(command).data(), environ) !=
      0)
    process_ = 0;
  posix_spawn_file_actions_destroy(&actions);
}

Child::~Child() {
  if (process_ == 0) return;
  kill(process_, SIGTERM);
  TEMP_FAILURE_RETRY(waitpid(process_, nullptr, 0));
}

int Child::wait() {
  if (process_ == 0) return kNotStarted;
  int status = 0;
  pid_t ended = 0;
  while (ended == 0) {
    pause_unless_stopped();
    ended = waitpid(process_, &status, WNOHANG);
  }
  process_ = 0;
  if (ended < 0) return kNotStarted;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::optional<Words> lines_printed_by(const Words& command, Complaints complaints) {
  const std::string line = shell_command(command) + (complaints == Complaints::Dropped ? " 2>/dev/null" : "");
  std::FILE* output =
      popen(line.c_str(), "r");  // NOLINT(cert-env33-c, bugprone-command-processor): each word is quoted
  if (output == nullptr) return std::nullopt;
  std::string text;
  for (int c = std::fgetc(output); c != EOF; c = std::fgetc(output)) text += static_cast<char>(c);
  if (pclose(output) != 0) return std::nullopt;
  Words lines = split_list(text, '\n');
  std::erase(lines, "");
  return lines;
}

}  // namespace moecheck
