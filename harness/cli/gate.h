// moecheck gate
#pragma once

#include <string>

#include "harness/cli/shared_options.h"
#include "harness/exit_code.h"

namespace moecheck {

struct GateOptions {
  std::string baseline;
  std::string run;
  RuleOptions rules;
  std::string markdown;
  bool accept = false;
  bool accept_losses = false;
  bool verbose = false;
};

ExitCode run_gate(const GateOptions& options);

}  // namespace moecheck
