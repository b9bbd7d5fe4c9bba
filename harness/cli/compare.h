// moecheck compare
#pragma once

#include <string>
#include <vector>

#include "harness/cli/shared_options.h"
#include "harness/exit_code.h"

namespace moecheck {

struct CompareOptions {
  std::string a;
  std::string b;
  std::vector<std::string> runs;  // in which `a` and `b` name things; if there are none, those two are paths
  std::vector<std::string> more_runs;
  std::string case_words;
  RuleOptions rules;
  std::string markdown;
  std::string out;
  std::string commit_url;
  bool verbose = false;
};

ExitCode run_compare(CompareOptions options);

}  // namespace moecheck
