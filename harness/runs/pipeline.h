// Keeps every core busy around the one thread that calls the backends. docs/architecture.md has the design.
#pragma once

#include <deque>
#include <future>
#include <semaphore>
#include <set>

#include "harness/check/tape.h"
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
  struct MadeCase {
    Case test;
    std::shared_ptr<const SharedWeights> weights;  // held so that the cache finds them; may be null
  };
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
    int threads = 1;
    std::shared_future<MadeCase> made;
    std::shared_ptr<Examiner> examiner;  // one for all the tactics of a case, which often give the same bits
    std::shared_ptr<Tape> tape;          // from here on, set when the backend has been called
    Status status = Status::Pass;        // if every value on the tape is right
    std::shared_future<Judged> judged;
  };

  std::optional<Slot> slot_for(const Job& job) const;
  bool fits(const Slot& slot) const;
  void admit();
  void make_case(Slot& slot);
  bool call_backend(size_t position);
  void judge_later(Slot& slot, const Case& test, std::shared_future<Judged> earlier_tactic);
  std::optional<HeadStart> head_start(const Slot& slot);
  void conclude(std::optional<HeadStart> start);
  template <typename Work>
  auto in_background(int threads, Work work) -> std::shared_future<decltype(work())>;

  Run& run_;
  JobPlan plan_;
  int threads_;
  double budget_;  // bytes
  size_t jobs_;
  std::counting_semaphore<> free_cores_;
  size_t next_ = 0;    // the first job without a result, which is that of the first slot
  size_t called_ = 0;  // the slots that have a tape
  size_t lead_ = 0;    // how many of those there may be; it grows with each job that does not fail
  std::set<std::pair<const BackendUnderTest*, std::string>> taken_schemes_;
  std::deque<Slot> slots_;  // last, since dropping one waits for its tasks
};

}  // namespace moecheck
