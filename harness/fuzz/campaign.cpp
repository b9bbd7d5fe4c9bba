#include "harness/fuzz/campaign.h"

#include <algorithm>

#include "harness/backend/limits.h"

namespace moecheck {
namespace {

// Small at first, so that a short run can be split; then long enough to learn what the backend refuses.
constexpr int64_t kFirstBatch = 4;
constexpr int64_t kLongestBatch = 256;
constexpr int64_t kCasesPerSoak = 8;
constexpr int64_t kDrawsPerBatch = int64_t{1} << 20;

}  // namespace

Campaign::Campaign(Run& run, BackendUnderTest& tested, const RunRequest& options, int64_t most_cases)
    : run_(run), tested_(tested), options_(options), most_cases_(most_cases) {
  for (const BackendUnderTest& each : run.backends()) {
    if (&each == &tested) first_place_ = orders_per_case_;
    orders_per_case_ += std::ssize(each.tactics);
  }
  start_next_batch();
}

void Campaign::start_next_batch() {
  const Shard& shard = options_.log.shard;
  const int64_t openers = std::ssize(options_.log.required);
  do {
    ++batch_;
    next_case_ = batch_end_;
    batch_end_ += is_opening() ? 1 : std::min(kFirstBatch + batch_ - openers, kLongestBatch);
  } while (shard.count > 0 && batch_ % shard.count != shard.index);

  const BackendDescription& backend = tested_.backend->description();
  const auto seed = static_cast<uint64_t>(options_.selection.seed.value_or(0));
  FuzzSpace space{options_.selection.schemes, options_.selection.keys, multiples_of(backend),
                  options_.selection.ranks.value_or(0)};
  if (is_opening()) space.schemes = {options_.log.required[batch_]};
  explorer_.emplace(std::move(space), is_opening() ? ~seed : seed,
                    (is_opening() ? batch_ : batch_ - openers) * kDrawsPerBatch);
}

void Campaign::advance() {
  const std::optional<CaseLine> line = explorer_->next();
  if (!line) {
    exhausted_ = !is_opening();
    start_next_batch();
    return;
  }
  const bool taken = examine(*line);
  exhausted_ = run_.has_given_up(tested_);
  explorer_->learn(*line, taken);
  ++(taken ? taken_ : refused_);
  if (taken && ++next_case_ == batch_end_) start_next_batch();
}

// What the backend refuses is no result: the run is about what it takes. Returns whether a tactic took it.
bool Campaign::examine(const CaseLine& line) {
  SelectedCase selected{.line = line, .group = "fuzz"};
  selected.answers = axes_answered(options_.selection, selected);
  std::vector<Job> jobs;
  bool taken = false;
  int64_t order = next_case_ * orders_per_case_ + first_place_;
  // Each case has so many places in the order. Where it is offered more tactics, its seed picks among them.
  std::vector<std::string> tactics = tested_.tactics_for(selected);
  if (tested_.of_case != CaseTactics::None) tactics = {tactics[line.seed % tactics.size()]};
  for (const std::string& tactic : tactics) {
    if (const Result* earlier = run_.log().earlier_result(order)) {
      if (earlier->case_line != to_string(line)) return false;  // a later draw got this place
      taken = true;
    } else {
      jobs.push_back({order, &tested_, selected, tactic});
    }
    ++order;
  }
  for (const Job& job : jobs) {
    const auto examine = [&](const Case& test) {
      return run_.examiner().examine(*tested_.backend, test, job.tactic,
                                     line.seed % kCasesPerSoak == 0 ? Properties::Soak : Properties::All);
    };
    taken |= run_.skip_if_too_large(job) || run_.perform(job, examine, false);
  }
  return taken;
}

}  // namespace moecheck
