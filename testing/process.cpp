#include "testing/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "testing/paths.h"

namespace moecheck::testing {
namespace {

std::string contents(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// coreutils applies the options, which keeps this file free of signal handling.
std::vector<std::string> wrapped(const std::vector<std::string>& command, const CommandOptions& options) {
  std::vector<std::string> words{"env"};
  if (!options.directory.empty()) words.push_back("--chdir=" + options.directory.string());
  words.insert(words.end(),
               {"timeout", "--foreground", "--signal=KILL", std::to_string(options.timeout_seconds), "env"});
  words.insert(words.end(), options.environment.begin(), options.environment.end());
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

}  // namespace

CommandResult run_command(const std::vector<std::string>& command, const CommandOptions& options) {
  const TemporaryFolder folder;
  std::vector<std::string> words = wrapped(command, options);
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, (folder / "out").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder / "err").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), words[0]);

  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), contents(folder / "out"),
          contents(folder / "err")};
}

CommandResult run_moecheck(std::vector<std::string> arguments, const CommandOptions& options) {
  arguments.insert(arguments.begin(), (build_dir() / "moecheck").string());
  return run_command(arguments, options);
}

}  // namespace moecheck::testing
