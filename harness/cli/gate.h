// moecheck gate
#pragma once

#include <string>

#include "harness/exit_code.h"

namespace moecheck {

struct GateOptions {
  std::string baseline;
  std::string run;
  std::string threshold;  // in percent, as typed; empty for the default
  std::string noise;
  std::string known;
  std::string markdown;
  bool accept = false;
  bool accept_losses = false;
  bool verbose = false;
};

ExitCode run_gate(const GateOptions& options);

}  // namespace moecheck
