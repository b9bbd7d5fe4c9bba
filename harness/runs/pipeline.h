// Keeps every core busy around the one thread that calls the backends. docs/architecture.md has the design.
#pragma once

#include <deque>
#include <future>

#include "harness/check/tape.h"
#include "harness/runs/background.h"
#include "harness/runs/run.h"

namespace moecheck {

// How a command examines its jobs.
struct JobPlan {
  std::function<Examination(const Job&, const Case&)> examine;
  // Those with which `examine` calls Examiner::examine(), and does nothing else. None if it does more.
  std::function<std::optional<Properties>(const Job&)> properties;
};

// Performs all of a run's jobs, with the results that they would have one by one, and in their order.
class Pipeline {
 public:
  Pipeline(Run& run, JobPlan plan);

  void perform_all();

 private:
  using Weights = std::vector<std::shared_ptr<const SharedWeights>>;  // held so that the cache finds them
  struct Judged {
    Examination examination;
    bool is_strengthened = false;
  };
  // A job between its admission and its result.
  struct Slot {
    const Job* job = nullptr;
    Properties properties = Properties::None;
    std::string weights;  // equal for jobs that share theirs
    double weight_bytes = 0;
    double other_bytes = 0;
    bool is_large = false;
    bool has_many_tokens = false;
    std::shared_future<Case> made;
    std::shared_ptr<Examiner> examiner;  // one for all the tactics of a case, which often give the same bits
    // Set when the backend has been asked whether it takes the case.
    std::shared_ptr<Tape> tape;
    std::shared_future<Weights> made_weights;  // none if it does not
    Status status = Status::Pass;              // so far, if every value on the tape is right
    // Set when it has been called.
    std::shared_future<Judged> judged;
  };

  std::optional<Slot> slot_for(const Job& job) const;
  bool fits(const Slot& slot) const;
  void admit();
  void make_case(Slot& slot);
  bool ask_backend();
  void ask_about_made_cases();
  void make_weights(Slot& slot, const Acceptance& acceptance);
  bool call_backend();
  void judge_later(Slot& slot, const Case& test, std::shared_future<Judged> earlier_tactic);
  std::optional<HeadStart> head_start(const Slot& slot);
  void conclude(std::optional<HeadStart> start);

  Run& run_;
  JobPlan plan_;
  double budget_;  // bytes
  size_t jobs_;
  size_t most_slots_;
  Background background_;
  size_t next_ = 0;    // the first job without a result, which is that of the first slot
  size_t asked_ = 0;   // the slots that have a tape
  size_t called_ = 0;  // those whose tape is full
  size_t lead_ = 0;    // how many of those there may be; it grows with each job that does not fail
  bool has_failed_ = false;
  std::deque<Slot> slots_;  // last, since dropping one waits for its tasks
};

}  // namespace moecheck
