// What the commands that run backends share: their options, and the path of one result into the log.
#pragma once

#include <memory>

#include "harness/check/examiner.h"
#include "harness/check/run_log.h"
#include "harness/check/selection.h"
#include "harness/check/subjects.h"

namespace moecheck {

struct SessionOptions {
  Selection selection;
  SubjectOptions subjects;
  LogOptions log;
  std::string profile;
};

class Session {
 public:
  // `own_backend` is a name that the command serves itself, with no worker.
  Session(SessionOptions options, Purpose purpose, std::string_view own_backend);

  const std::vector<SelectedCase>& cases() const { return selected_.cases; }
  std::vector<Subject>& subjects() { return subjects_; }
  bool wants_own_backend() const { return wants_own_backend_; }
  Examiner& examiner() { return examiner_; }
  RunLog& log() { return log_; }

  // The case as this backend gets it, with a suite's sizes rounded up to its multiples.
  SelectedCase fitted(const SelectedCase& selected, const Subject& subject) const;

  // Diagnoses a failure, keeps it for replay, and logs the result. `subject` is null for the own backend.
  void record(Subject* subject, const SelectedCase& selected, const Case& test, Examination examination);

 private:
  void require_one_quantizer(Result& result, const Case& test);
  std::string replay_command(const Subject* subject, const Result& result,
                             std::vector<std::string> arguments) const;

  SessionOptions options_;
  bool wants_own_backend_;
  SelectedCases selected_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_;
  RunLog log_;
  std::vector<Subject> subjects_;
  std::map<std::string, std::vector<std::string>> fitting_quantizers_;
};

Case load_case(const SelectedCase& selected);

}  // namespace moecheck
