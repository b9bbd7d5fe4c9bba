// What the commands that run backends share: their options, and the path of one result into the log.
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

class Session {
 public:
  // `own_backend` is a name that the command serves itself, with no worker.
  Session(SessionOptions options, Purpose purpose, std::string_view own_backend);

  const std::string& hardware_file() const { return options_.hardware; }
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
  // The quantizers that fit every case of one kind so far, and the arguments of the cases that ruled others
  // out.
  struct QuantizerFit {
    std::vector<std::string> names;
    std::vector<std::string> witnesses;
  };

  std::vector<std::string> require_one_quantizer(Result& result, const SelectedCase& selected,
                                                 const Case& test);
  std::vector<std::string> shrink_and_keep(Subject* subject, const SelectedCase& selected, const Case& test,
                                           Examination& examination);
  std::string replay_command(const Subject* subject, const Result& result,
                             std::vector<std::string> arguments) const;

  SessionOptions options_;
  bool wants_own_backend_;
  SelectedCases selected_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_;
  Shrinker shrinker_;
  RunLog log_;
  std::vector<Subject> subjects_;
  std::map<std::string, QuantizerFit> fitting_quantizers_;
};

Case load_case(const SelectedCase& selected);

}  // namespace moecheck
