#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

struct SelftestOptions {
  std::vector<std::string> suites;   // empty: all that check, or with mutations only smoke
  std::vector<std::string> faults;   // names, stages or "all"; empty: all but the invented ones
  std::vector<std::string> schemes;  // empty: all
  std::optional<int64_t> seed;
  std::optional<int64_t> at_least;  // so many catches pass; else it takes all
  std::string out;
  bool mutations = false;
  bool verbose = false;
};

ExitCode run_selftest(const SelftestOptions& options);

}  // namespace moecheck
