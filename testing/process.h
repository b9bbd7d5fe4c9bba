// Running a program as a user would.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace moecheck::testing {

struct CommandOptions {
  std::vector<std::string> environment;  // "NAME=value", added to this process's
  std::filesystem::path directory;       // where it runs; empty for here
  int timeout_seconds = 300;             // then it is killed
};

struct CommandResult {
  int exit_code = 0;  // 128 + N after signal N
  std::string out;
  std::string err;
};

// The first word is looked up in PATH. No shell is involved, and stdin is empty.
CommandResult run_command(const std::vector<std::string>& command, const CommandOptions& options = {});

// Runs the moecheck program of this build.
CommandResult run_moecheck(std::vector<std::string> arguments, const CommandOptions& options = {});

}  // namespace moecheck::testing
