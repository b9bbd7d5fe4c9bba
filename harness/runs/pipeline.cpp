#include "harness/runs/pipeline.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "harness/backend/available_memory.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/protocol/files.h"
#include "harness/backend/shared_weights.h"
#include "harness/check/weight_scout.h"
#include "harness/freed_memory.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

using Width = Background::Width;

constexpr double kShareOfMemory = 0.25;
// A thread's stack and heap, and what a small case needs to be judged.
constexpr double kBytesOfAJob = 128e6;
// A tape holds the inputs and outputs of some 25 calls, a few of them larger than the first.
constexpr double kCallsOnATape = 32;
// The backend may be so many cases ahead for each job, so that one slow verdict leaves no core idle.
constexpr size_t kLeadOfAJob = 8;
// The other weights that a case's properties need are made early up to so many times its own, in all.
constexpr double kWeightsOfASlot = 4;
// A case past either of these gets several threads: on one, it would hold up the results after it.
constexpr double kMostProductsOfAThread = 2e9;
constexpr double kMostWeightBytesOfAThread = 32e6;

constexpr double kMostTokenBytesOfAThread = 8e6;
constexpr std::chrono::milliseconds kPatienceForWeights{1};

bool have_same_case(const Job& a, const Job& b) { return a.selected.line == b.selected.line; }

bool needs_other_weights(Properties properties, double weight_bytes) {
  return properties >= Properties::All && weight_bytes <= kMostWeightBytesResent;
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
      budget_(kShareOfMemory * static_cast<double>(available_memory())),
      jobs_(static_cast<size_t>(
          std::clamp<double>(budget_ / kBytesOfAJob, 1, run.options().jobs.value_or(thread_count())))),
      most_slots_(static_cast<size_t>(sysconf(_SC_OPEN_MAX)) / (2 * WeightScout::kMostSets)),
      background_(jobs_) {
  keep_freed_memory(budget_ / 16);  // tapes are freed in bursts
}

void Pipeline::perform_all() {
  while (next_ < run_.jobs().size() && !run_.must_stop()) {
    admit();
    ask_about_made_cases();
    const bool has_result = called_ > 0 && is_ready(slots_.front().judged);
    if (!has_result && called_ < std::min(lead_, slots_.size()) && call_backend()) continue;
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
  return Slot{
      .job = &job,
      .properties = *properties,
      .weights = estimate_workload(job.selected).weights,
      .weight_bytes = cost.weight_bytes,
      .other_bytes =
          kCallsOnATape * cost.token_bytes +
          (needs_other_weights(*properties, cost.weight_bytes) ? kWeightsOfASlot * cost.weight_bytes : 0),
      .is_large = is_large,
      .has_many_tokens = cost.token_bytes > kMostTokenBytesOfAThread};
}

bool Pipeline::fits(const Slot& slot) const {
  double bytes = 0;
  const Slot* previous = nullptr;
  const auto count = [&](const Slot& next) {
    const bool shares_weights = previous != nullptr && previous->weights == next.weights;
    bytes += next.other_bytes + (shares_weights ? 0 : next.weight_bytes);
    previous = &next;
  };
  std::ranges::for_each(slots_, count);
  count(slot);
  return bytes <= budget_;
}

void Pipeline::admit() {
  while (next_ + slots_.size() < run_.jobs().size() &&
         slots_.size() < std::min(lead_ + std::min(lead_, 2 * jobs_), most_slots_)) {
    std::optional<Slot> slot = slot_for(run_.jobs()[next_ + slots_.size()]);
    if (!slot || !fits(*slot)) return;
    make_case(*slot);
    slots_.push_back(std::move(*slot));
  }
}

void Pipeline::make_case(Slot& slot) {
  const Job& job = *slot.job;
  if (!slots_.empty() && have_same_case(*slots_.back().job, job)) {
    slot.made = slots_.back().made;
    slot.examiner = slots_.back().examiner;
    return;
  }
  slot.examiner = std::make_shared<Examiner>(run_.weights(), run_.examiner().profiles());
  slot.made = background_.run(slot.has_many_tokens ? Width::Few : Width::One,
                              [&job] { return generate(job.selected.line.value()); });
}

// Asks about the next slot, since the weights of a case that is refused are never needed. Returns whether it
// did.
bool Pipeline::ask_backend() {
  // A crash, a hang or a broken check is dealt with before the backend gets another case.
  const auto has_failed = [](const Slot& slot) { return is_failure(slot.status); };
  if (asked_ == slots_.size() || (asked_ > 0 && has_failed(slots_[asked_ - 1])) ||
      (called_ > 0 && has_failed(slots_[called_ - 1])))
    return false;
  Slot& slot = slots_[asked_];
  return !run_.would_give_up(*slot.job) && gets_through([&] {
    auto tape = std::make_shared<Tape>(*slot.job->tested->backend);
    const Acceptance& acceptance = tape->accept_early(slot.made.get(), slot.job->tactic);
    if (acceptance.ok()) {
      make_weights(slot, acceptance);
    } else {
      slot.status = acceptance.setback->status();
    }
    slot.tape = std::move(tape);
    ++asked_;
  });
}

void Pipeline::ask_about_made_cases() {
  while (asked_ < slots_.size() && is_ready(slots_[asked_].made) && ask_backend()) {
  }
}

void Pipeline::make_weights(Slot& slot, const Acceptance& acceptance) {
  const bool scouts = needs_other_weights(slot.properties, slot.weight_bytes);
  for (const Slot& other : slots_ | std::views::take(asked_) | std::views::reverse) {
    if (!other.made_weights.valid() || other.job->tested != slot.job->tested) continue;
    if (scouts ? other.examiner != slot.examiner : other.made.get().weights_id != slot.made.get().weights_id)
      break;
    slot.made_weights = other.made_weights;
    return;
  }
  slot.made_weights = background_.run(
      slot.is_large ? Width::Few : Width::One,
      [this, test = slot.made.get(), &job = *slot.job, properties = slot.properties, scouts, acceptance,
       most_bytes = kWeightsOfASlot * slot.weight_bytes, examiner = slot.examiner,
       backend = slot.job->tested->backend->description()] {
        Weights weights;
        gets_through([&] {
          weights = {run_.weights()->make_early(test, layout_for(test.problem, backend.layout))};
          if (!scouts) return;
          WeightScout scout(backend, acceptance, *run_.weights(), most_bytes);
          examiner->rehearse(scout, test, job.tactic, properties);
          std::ranges::move(scout.take_weights(), std::back_inserter(weights));
        });
        return weights;
      });
}

// Makes the calls of the next slot. Returns whether it did.
bool Pipeline::call_backend() {
  Slot& slot = slots_[called_];
  const Job& job = *slot.job;
  if (run_.would_give_up(job) || (called_ > 0 && is_failure(slots_[called_ - 1].status))) return false;
  if (asked_ == called_ && !ask_backend()) return false;
  if (slot.made_weights.valid()) {
    while (slot.made_weights.wait_for(kPatienceForWeights) != std::future_status::ready)
      ask_about_made_cases();
    slot.made_weights.get();
  }
  const Case& test = slot.made.get();
  run_.log().announce(test.line);
  if (!gets_through(
          [&] { slot.status = run_.examiner().rehearse(*slot.tape, test, job.tactic, slot.properties); })) {
    slot.tape = std::make_shared<Tape>(*job.tested->backend);
    lead_ = 0;
    return false;
  }
  slot.tape->rewind(nullptr);
  const bool follows_tactic = called_ > 0 && slots_[called_ - 1].examiner == slot.examiner;
  judge_later(slot, run_.weights()->reuse(test),
              follows_tactic ? slots_[called_ - 1].judged : std::shared_future<Judged>());
  ++called_;
  return true;
}

void Pipeline::judge_later(Slot& slot, const Case& test, std::shared_future<Judged> earlier_tactic) {
  slot.judged = background_.run(
      slot.is_large ? Width::All : Width::One,
      [this, test, &job = *slot.job, properties = slot.properties, examiner = slot.examiner,
       tape = slot.tape] {
        Judged judged{examiner->examine(*tape, test, job.tactic, properties)};
        judged.is_strengthened =
            run_.options().identifies && !tape->has_strayed() &&
            run_.inference().strengthen_if_probed(*job.tested->backend, tape->description(), test,
                                                  examiner->profiles(), judged.examination);
        return judged;
      },
      [earlier = std::move(earlier_tactic)] {
        if (earlier.valid()) earlier.wait();
      });
}

// None if the job must be done anew. A failure on tape is never dropped, since it may not come again.
std::optional<HeadStart> Pipeline::head_start(const Slot& slot) {
  const Job& job = *slot.job;
  HeadStart start{slot.made.get()};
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
  if (!start) background_.await_discarded();  // the job may need all the memory, or be timed
  run_.perform(job, [&](const Case& test) { return plan_.examine(job, test); }, true, std::move(start));
  if (!slots_.empty()) {
    auto done = std::make_shared<Slot>(std::move(slots_.front()));
    slots_.pop_front();
    // The tasks of one that was never called may still read what this pipeline owns.
    const double bytes = done->weight_bytes + done->other_bytes;
    if (called_ > 0) background_.discard(std::move(done), bytes);
  }
  if (asked_ > 0) --asked_;
  if (called_ > 0) --called_;
  lead_ = std::min(lead_ + (has_failed_ ? 1 : jobs_), kLeadOfAJob * jobs_);
  if (std::ranges::none_of(std::span(run_.log().run().results).subspan(results), &Result::failed)) return;
  // What went wrong may have spoiled the calls after it, so they are made again. The lead is earned anew,
  // which keeps a backend that often fails from doing much twice.
  slots_.clear();
  has_failed_ = true;
  asked_ = 0;
  called_ = 0;
  lead_ = 0;
}

}  // namespace moecheck
