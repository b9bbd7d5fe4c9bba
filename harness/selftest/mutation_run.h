// Runs suites on the backend `faulty` until each fault has failed a case.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/faulty/fault.h"
#include "harness/runs/selection.h"
#include "reports/result.h"

namespace moecheck {

struct Mutant {
  const faulty::Fault* fault = nullptr;
  std::string scheme;            // in which it must be caught; empty: in any
  int64_t cases_run = 0;         // that it could touch
  std::string suite;             // that caught it
  std::optional<Result> proof;   // the first case that it failed and its control passed
  std::optional<Culprit> named;  // by the diagnosis, if the fault says which is right
};

struct MutationRun {
  std::vector<Mutant> faults;
  // Results that prove nothing and should not be: a control that failed, or a crash that no fault models.
  std::vector<Result> troubles;
};

// A fault that must be caught in each scheme becomes a mutant for each that it applies to. The suites are
// taken in order, and the cases that `selection` picks of each from the cheapest up.
MutationRun run_mutants(const std::vector<const faulty::Fault*>& faults,
                        const std::vector<std::string>& suites, const Selection& selection);

}  // namespace moecheck
