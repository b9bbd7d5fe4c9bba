// What the commands that run backends share: their options, their jobs, and the path of one result into the
// log.
#pragma once

#include <memory>

#include "harness/check/examiner.h"
#include "harness/identify/inference.h"
#include "harness/runs/backends_under_test.h"
#include "harness/runs/hang_limit.h"
#include "harness/runs/inquiry.h"
#include "harness/runs/run_log.h"
#include "harness/runs/selection.h"

namespace moecheck {

struct RunRequest {
  Selection selection;
  BackendChoice backends;
  LogOptions log;
  std::string profile;
  std::string hardware;     // a file of devices' ceilings
  bool identifies = false;  // a bounded verdict is strengthened by a profile that the run finds
  bool stops_at_failure = false;
  std::optional<int> jobs;     // cases that are made or judged at once; by default, one for each thread
  double shrink_seconds = 30;  // for one failure
};

// One case on one backend with one tactic.
struct Job {
  int64_t order = 0;                   // as in Result
  BackendUnderTest* tested = nullptr;  // null for the command's own backend
  SelectedCase selected;               // with a suite's sizes rounded up to the backend's multiples
  std::string tactic;
  bool in_sequence = false;  // nothing else may be called between its case and the neighbours
};

// A job whose first examination was made ahead of its turn.
struct HeadStart {
  Case test;
  Examination examination;
  bool is_strengthened = false;
};

class Run {
 public:
  // `own_backend` is a name that the command serves itself, with no worker. `terms` holds those of the
  // command's own options that shards, and a resumed run, must agree on.
  Run(RunRequest options, Purpose purpose, std::string_view own_backend, std::string_view terms = "");

  // This shard's, less those that were done before the run was resumed.
  const std::vector<Job>& jobs() const { return jobs_; }
  std::vector<BackendUnderTest>& backends() { return backends_; }
  Examiner& examiner() { return examiner_; }
  RunLog& log() { return log_; }
  const RunRequest& options() const { return options_; }
  const std::shared_ptr<WeightCache>& weights() const { return weights_; }
  ProfileInference& inference() { return inference_; }
  bool has_ranks() const { return selected_.ranks > 0; }

  // Logs the job as skipped if memory cannot hold its case. None of jobs() is such a one.
  bool skip_if_too_large(const Job& job);
  // Whether the backend has hung too often to be given any case. The run then says so.
  bool has_given_up(const BackendUnderTest& tested);
  // Whether perform() would skip the job for that reason, or for the hangs of its scheme.
  bool would_give_up(const Job& job) const { return hangs_.verdict_on(blank_result_of(job)).has_value(); }
  // Makes the job's case, has `examine` try it, diagnoses a failure, and logs the result, or one for each
  // rank. A refusal is logged only if `logs_refusal`. Returns whether the backend took the case.
  bool perform(const Job& job, const std::function<Examination(const Case&)>& examine,
               bool logs_refusal = true, std::optional<HeadStart> start = {});
  // Whether a failure has ended the run, as -x asks. Call it only when there is more to do.
  bool must_stop();
  // As the run has it.
  Device& device_of(const BackendUnderTest& tested);

 private:
  void plan_jobs();
  void name_backends();
  void note_loaded_code(BackendUnderTest& tested);
  Result blank_result_of(const Job& job) const;
  void skip(const Job& job, Outcome outcome);
  const Case& case_of(const Job& job);
  std::vector<Result> results_of(const Job& job, const Case& test, const ReplayTrials::Examine& examine,
                                 Examination examination);
  bool may_copy(const Job& job) const;
  bool is_done(const Job& job) const;

  std::string replay_command(const BackendUnderTest* tested, const Examination& examination) const;

  RunRequest options_;
  bool wants_own_backend_;
  SelectedCases selected_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_;

  RunLog log_;
  Inquiry inquiry_;
  ProfileInference inference_;
  HangLimit hangs_;
  std::vector<BackendUnderTest> backends_;
  std::vector<Job> jobs_;
  std::optional<Case> current_;
  bool has_failed_ = false;
};

}  // namespace moecheck
