#pragma once

#include <optional>
#include <string>

#include "harness/exit_code.h"

namespace moecheck {

struct ExcuseOptions {
  std::string run;
  std::optional<int64_t> group;  // may be left out if the run has only one
  std::string reason;
  std::string known;
};

// Adds one entry for a group of failures to a file of known failures.
ExitCode run_excuse(const ExcuseOptions& options);

}  // namespace moecheck
