// What no one case can settle, and so no one shard either.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "harness/exit_code.h"
#include "reports/result.h"

namespace moecheck {

// Variants differ by more than the bound, so a kernel that fits a different one on each case has none.
class OneQuantizerRule {
 public:
  // Fails a pass that fits none of the quantizers that fit all those before it.
  void apply(Result& result);

 private:
  struct Fit {
    std::vector<std::string> names;
    std::string witnesses;  // the arguments of the cases that ruled others out
  };

  std::map<std::tuple<std::string, std::string, std::string, std::string, std::string, bool>, Fit> fits_;
};

// For StoredRun::unmet. Of a part of a run, only what the rest of it cannot mend.
std::vector<Unmet> unmet_across_cases(const StoredRun& run);

// For a run that has all the results it will get: puts them in order, adds what is unmet, and groups its
// failures.
void conclude(StoredRun& run);
ExitCode exit_code_of(const StoredRun& run);

}  // namespace moecheck
