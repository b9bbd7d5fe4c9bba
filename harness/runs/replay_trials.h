// Tries a failure's replay in a new worker, and finds the earlier cases that it needs.
#pragma once

#include <chrono>
#include <functional>

#include "harness/check/examiner.h"
#include "harness/runs/selection.h"

namespace moecheck {

// For one backend and tactic.
class ReplayTrials {
 public:
  using Examine = std::function<Examination(const Case&)>;

  struct Finding {
    ReplayTrial trial = ReplayTrial::NotTried;
    std::vector<SelectedCase> earlier;  // that must run first
  };

  explicit ReplayTrials(Backend& backend) : backend_(&backend) {}

  // The backend has been given this case.
  void note(const SelectedCase& selected) { history_.push_back(selected); }
  // Whether this failure's replay is to be tried.
  bool takes(const Failure& failure);
  bool fails_alone(const Examine& examine, const Case& test) { return fails_after({}, examine, test); }
  // For a case that passes alone.
  Finding find_earlier_cases(const Examine& examine, const Case& test);

 private:
  bool fails_after(std::span<const SelectedCase> earlier, const Examine& examine, const Case& test);

  Backend* backend_;

  std::chrono::duration<double> spent_{};
  std::vector<Failure> kinds_tried_;
  std::vector<SelectedCase> history_;
};

}  // namespace moecheck
