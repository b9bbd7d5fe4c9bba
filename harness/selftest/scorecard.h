// What a self-test found, as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "harness/selftest/mutation_run.h"

namespace moecheck {

struct Scorecard {
  std::vector<std::string> suites;
  MutationRun mutations;

  int64_t caught() const;
};

// With `verbose`, each fault's case and what the verdict said, too.
std::string scorecard_text(const Scorecard& card, bool verbose);
std::string scorecard_json(const Scorecard& card);

}  // namespace moecheck
