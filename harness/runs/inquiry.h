// What a run does about a failure: finds its cause, shrinks it, keeps its case, and gives a command that
// replays it.
#pragma once

#include <map>
#include <tuple>

#include "harness/diagnose/shrinker.h"
#include "harness/diagnose/stage_finder.h"
#include "harness/runs/replay_trials.h"
#include "harness/runs/run_log.h"

namespace moecheck {

// One case that failed.
struct FailedJob {
  int64_t order;
  Backend* backend;  // null for the command's own
  const SelectedCase& selected;
  const Case& test;
  const ReplayTrials::Examine& examine;  // as the run examined it
  std::string command;                   // that replays cases on this backend
  bool may_copy;                         // its data may go into the run's folder
};

class Inquiry {
 public:
  // `seconds` and `hang_seconds` are as Shrinker's.
  Inquiry(Examiner& examiner, RunLog& log, double seconds, double hang_seconds)
      : examiner_(examiner), log_(log), shrinker_(seconds, hang_seconds) {}

  // Call it for each case that a backend was given, after any inquiry into it.
  void note(Backend& backend, const std::string& tactic, const SelectedCase& selected) {
    trials_of(backend, tactic).note(selected);
  }
  void inquire(const FailedJob& job, Examination& examination);

 private:
  ReplayTrials& trials_of(Backend& backend, const std::string& tactic);
  ReplayTrials::Finding find_cause(const FailedJob& job, Examination& examination);
  void keep(const FailedJob& job, Examination& examination, const ReplayTrials::Finding& finding);

  Examiner& examiner_;
  RunLog& log_;

  Shrinker shrinker_;
  StageFinder stages_;
  std::map<std::pair<Backend*, std::string>, ReplayTrials> trials_;
  std::map<std::tuple<Backend*, std::string, Culprit>, int64_t> fault_searches_;
};

// For a shell: the words that select this case alone.
std::string argument_text(const SelectedCase& selected);

}  // namespace moecheck
