// What the commands that run backends share: their options, their jobs, and the path of one result into the
// log.
#pragma once

#include <memory>

#include "harness/check/examiner.h"
#include "harness/check/run_log.h"
#include "harness/check/selection.h"
#include "harness/check/subjects.h"
#include "harness/diagnose/shrinker.h"

namespace moecheck {

struct SessionOptions {
  Selection selection;
  SubjectOptions subjects;
  LogOptions log;
  std::string profile;
  std::string hardware;        // a file of devices' ceilings
  double shrink_seconds = 30;  // for one failure
};

// One case on one backend with one tactic.
struct Job {
  int64_t order = 0;           // as in Result
  Subject* subject = nullptr;  // null for the command's own backend
  SelectedCase selected;       // with a suite's sizes rounded up to the backend's multiples
  std::string tactic;
};

class Session {
 public:
  // `own_backend` is a name that the command serves itself, with no worker. `terms` holds those of the
  // command's own options that shards, and a resumed run, must agree on.
  Session(SessionOptions options, Purpose purpose, std::string_view own_backend, std::string_view terms = "");

  // This shard's, less those that were done before the run was resumed.
  const std::vector<Job>& jobs() const { return jobs_; }
  std::vector<Subject>& subjects() { return subjects_; }
  Examiner& examiner() { return examiner_; }
  RunLog& log() { return log_; }

  // Logs the job as skipped if memory cannot hold its case. None of jobs() is such a one.
  bool skip_if_too_large(const Job& job);
  // Announces the job, and gives its case, which lasts until the next call.
  const Case& start(const Job& job);
  // Diagnoses a failure and keeps it for replay. There is one result, or one for each rank.
  std::vector<Result> results_of(const Job& job, const Case& test, Examination examination);
  void record(const Job& job, const Case& test, Examination examination) {
    log_.add(results_of(job, test, std::move(examination)));
  }

 private:
  void plan_jobs();
  bool is_done(const Job& job) const;
  std::vector<std::string> shrink_and_keep(const Job& job, const Case& test, Examination& examination);
  std::string replay_command(const Subject* subject, const Examination& examination) const;

  SessionOptions options_;
  bool wants_own_backend_;
  SelectedCases selected_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_;
  Shrinker shrinker_;
  RunLog log_;
  std::vector<Subject> subjects_;
  std::vector<Job> jobs_;
  std::optional<Case> current_;
};

}  // namespace moecheck
