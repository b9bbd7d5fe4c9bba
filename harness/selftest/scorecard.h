// What a self-test found, as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "harness/selftest/mutation_run.h"

namespace moecheck {

struct Scorecard {
  std::vector<std::string> suites;
  MutationRun mutations;

  // Named faults, each of which counts only if it was caught in all its schemes.
  int64_t caught() const;
  int64_t tried() const;
  // Whether the mutations that were tried, if any, were caught at the rate that smoke is held to.
  bool catches_enough_mutations() const;
};

// With `verbose`, the text also has each fault's case and what the verdict said.
std::string scorecard_text(const Scorecard& card, bool verbose);
std::string scorecard_json(const Scorecard& card);

}  // namespace moecheck
