#include "harness/runs/pipeline.h"

#include <algorithm>

#include "harness/backend/available_memory.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/protocol/files.h"
#include "harness/backend/shared_weights.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr double kShareOfMemory = 0.25;
// A thread's stack and heap, and what a small case needs to be judged.
constexpr double kBytesOfAJob = 128e6;
// A tape holds the inputs and outputs of some 25 calls, a few of them larger than the first.
constexpr double kCallsOnATape = 32;
// The backend may be so many cases ahead for each job, so that one slow verdict leaves no core idle.
constexpr size_t kLeadOfAJob = 3;
// A case past either of these gets all threads: on one, it would hold up the results after it.
constexpr double kMostProductsOfAThread = 2e9;
constexpr double kMostWeightBytesOfAThread = 32e6;

// Held by a task while it computes.
class Core {
 public:
  explicit Core(std::counting_semaphore<>& free) : free_(free) { free_.acquire(); }
  ~Core() { free_.release(); }
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

 private:
  std::counting_semaphore<>& free_;
};

template <typename T>
bool is_ready(const std::shared_future<T>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool have_same_case(const Job& a, const Job& b) { return a.selected.line == b.selected.line; }

std::pair<const BackendUnderTest*, std::string> scheme_on_backend(const Job& job) {
  return {job.tested, scheme_label(job.selected.line.value().scheme)};
}

// Bad input and a lack of memory are reported where a serial run meets them.
template <typename Work>
bool gets_through(Work work) {
  try {
    work();
    return true;
  } catch (const InputError&) {
    return false;
  } catch (const CallFailed&) {
    return false;
  } catch (const std::exception& error) {
    if (!is_lack_of_memory(error)) throw;
    return false;
  }
}

}  // namespace

Pipeline::Pipeline(Run& run, JobPlan plan)
    : run_(run),
      plan_(std::move(plan)),
      threads_(thread_count()),
      budget_(kShareOfMemory * static_cast<double>(available_memory())),
      jobs_(static_cast<size_t>(
          std::clamp<double>(budget_ / kBytesOfAJob, 1, run.options().jobs.value_or(threads_)))),
      free_cores_(static_cast<std::ptrdiff_t>(jobs_)) {}

void Pipeline::perform_all() {
  while (next_ < run_.jobs().size() && !run_.must_stop()) {
    admit();
    const bool has_result = called_ > 0 && is_ready(slots_.front().judged);
    if (!has_result && called_ < std::min(lead_, slots_.size()) && call_backend(called_)) continue;
    conclude(called_ > 0 ? head_start(slots_.front()) : std::nullopt);
  }
}

// None for a job that must have the backend and the machine to itself.
std::optional<Pipeline::Slot> Pipeline::slot_for(const Job& job) const {
  const std::optional<Properties> properties = plan_.properties(job);
  const std::optional<CaseLine>& line = job.selected.line;
  if (jobs_ == 1 || run_.has_ranks() || !properties || !line || job.in_sequence) return std::nullopt;
  const CaseCost cost = estimate_cost(*line);
  const bool is_large =
      cost.products > kMostProductsOfAThread || cost.weight_bytes > kMostWeightBytesOfAThread;
  return Slot{.job = &job,
              .properties = *properties,
              .weights = estimate_workload(job.selected).weights,
              .weight_bytes = cost.weight_bytes,
              .other_bytes = kCallsOnATape * cost.token_bytes,
              .threads = is_large ? threads_ : 1};
}

bool Pipeline::fits(const Slot& slot) const {
  std::set<std::string_view> counted{slot.weights};
  double bytes = slot.weight_bytes + slot.other_bytes;
  for (const Slot& other : slots_)
    bytes += other.other_bytes + (counted.insert(other.weights).second ? other.weight_bytes : 0);
  return bytes <= budget_;
}

void Pipeline::admit() {
  while (next_ + slots_.size() < run_.jobs().size() && slots_.size() < lead_ + std::min(lead_, jobs_)) {
    std::optional<Slot> slot = slot_for(run_.jobs()[next_ + slots_.size()]);
    if (!slot || !fits(*slot)) return;
    make_case(*slot);
    slots_.push_back(std::move(*slot));
  }
}

template <typename Work>
auto Pipeline::in_background(int threads, Work work) -> std::shared_future<decltype(work())> {
  return std::async(std::launch::async, [threads, work = std::move(work)] {
    set_thread_count(threads);
    return work();
  });
}

void Pipeline::make_case(Slot& slot) {
  const Job& job = *slot.job;
  if (!slots_.empty() && have_same_case(*slots_.back().job, job)) {
    slot.made = slots_.back().made;
    slot.examiner = slots_.back().examiner;
    return;
  }
  slot.examiner = std::make_shared<Examiner>(run_.weights(), run_.examiner().profiles());
  // The weights of a case that the backend refuses are never needed.
  const bool makes_weights = taken_schemes_.contains(scheme_on_backend(job)) &&
                             std::ranges::count(slots_, slot.weights, &Slot::weights) == 0;
  slot.made = in_background(
      slot.threads, [this, &job, makes_weights, layout = job.tested->backend->description().layout] {
        const Core core(free_cores_);
        MadeCase made{generate(job.selected.line.value())};
        if (makes_weights)
          gets_through([&] {
            made.weights = run_.weights()->make_early(made.test, layout_for(made.test.problem, layout));
          });
        return made;
      });
}

// Returns whether it did.
bool Pipeline::call_backend(size_t position) {
  Slot& slot = slots_[position];
  const Job& job = *slot.job;
  // A crash, a hang or a broken check is dealt with before the backend gets another case.
  if (run_.would_give_up(job) || (position > 0 && is_failure(slots_[position - 1].status))) return false;
  auto tape = std::make_shared<Tape>(*job.tested->backend);
  const bool called = gets_through([&] {
    const Case& test = slot.made.get().test;
    run_.log().announce(test.line);
    slot.status = run_.examiner().rehearse(*tape, test, job.tactic, slot.properties);
  });
  if (!called) {
    lead_ = 0;
    return false;
  }
  if (slot.status == Status::Pass) taken_schemes_.insert(scheme_on_backend(job));
  slot.tape = std::move(tape);
  slot.tape->rewind(nullptr);
  const bool follows_tactic = position > 0 && slots_[position - 1].examiner == slot.examiner;
  judge_later(slot, run_.weights()->reuse(slot.made.get().test),
              follows_tactic ? slots_[position - 1].judged : std::shared_future<Judged>());
  ++called_;
  return true;
}

void Pipeline::judge_later(Slot& slot, const Case& test, std::shared_future<Judged> earlier_tactic) {
  slot.judged = in_background(
      slot.threads, [this, test, &job = *slot.job, properties = slot.properties, examiner = slot.examiner,
                     tape = slot.tape, earlier = std::move(earlier_tactic)] {
        if (earlier.valid()) earlier.wait();
        const Core core(free_cores_);
        Judged judged{examiner->examine(*tape, test, job.tactic, properties)};
        judged.is_strengthened =
            run_.options().identifies && !tape->has_strayed() &&
            run_.inference().strengthen_if_probed(*job.tested->backend, tape->description(), test,
                                                  examiner->profiles(), judged.examination);
        return judged;
      });
}

// None if the job must be done anew. A failure on tape is never dropped, since it may not come again.
std::optional<HeadStart> Pipeline::head_start(const Slot& slot) {
  const Job& job = *slot.job;
  HeadStart start{slot.made.get().test};
  const bool is_judged = gets_through([&] {
    start.examination = slot.judged.get().examination;
    start.is_strengthened = slot.judged.get().is_strengthened;
  });
  if (is_judged && !slot.tape->has_strayed()) return start;
  // A failure calls for the backend's stages, which the tape may lack.
  slot.tape->rewind(job.tested->backend.get());
  start.is_strengthened = false;
  const bool is_examined = gets_through([&] {
    start.examination = run_.examiner().examine(*slot.tape, start.test, job.tactic, slot.properties);
  });
  if (is_examined && (start.examination.result.failed() || !slot.tape->has_strayed())) return start;
  return std::nullopt;
}

void Pipeline::conclude(std::optional<HeadStart> start) {
  const Job& job = run_.jobs()[next_++];
  const size_t results = run_.log().run().results.size();
  run_.perform(job, [&](const Case& test) { return plan_.examine(job, test); }, true, std::move(start));
  if (!slots_.empty()) slots_.pop_front();
  if (called_ > 0) --called_;
  lead_ = std::min(lead_ + 1, kLeadOfAJob * jobs_);
  if (std::ranges::none_of(std::span(run_.log().run().results).subspan(results), &Result::failed)) return;
  // What went wrong may have spoiled the calls after it, so they are made again. The lead is earned anew,
  // which keeps a backend that often fails from doing much twice.
  slots_.clear();
  called_ = 0;
  lead_ = 0;
}

}  // namespace moecheck
