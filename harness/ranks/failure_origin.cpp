#include "harness/ranks/failure_origin.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace moecheck {
namespace {

// Each may bring about those before it in other ranks.
enum class Gravity : uint8_t { None, Stranded, Declined, Hung, Raised, Suspended, Broke };

Gravity gravity_of(const RankEnding& rank) {
  const Completion& completion = rank.completion;
  if (completion.ok()) return Gravity::None;
  if (rank.stranded) return Gravity::Stranded;
  if (completion.failure() == nullptr) return Gravity::Declined;
  if (completion.is(Status::Timeout)) return rank.stopped ? Gravity::Suspended : Gravity::Hung;
  return completion.returned_error ? Gravity::Raised : Gravity::Broke;
}

void add_circumstances(cause::Hang& hang, const std::vector<RankEnding>& ranks) {
  std::set<int64_t> hung;
  std::set<int64_t> answered;
  std::set<int64_t> empty;
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    (ranks[rank].completion.is(Status::Timeout) ? hung : answered).insert(rank);
    if (ranks[rank].tokens == 0) empty.insert(rank);
  }
  hang.hung = index_set(hung);
  hang.answered = index_set(answered);
  hang.without_tokens = index_set(empty);
}

// Summaries count refusals by their reason, which should vary with the rank only if the ranks disagree.
Completion refusal_of(const RankEnding& first, const std::vector<RankEnding>& ranks) {
  const auto agrees = [&](const RankEnding& rank) {
    return rank.completion.setback == first.completion.setback;
  };
  if (std::ranges::all_of(ranks, agrees)) return first.completion;
  const std::string reason = fmt::format("rank {}: {}", &first - ranks.data(), first.completion.message());
  return {first.completion.is(Status::Unsupported) ? Outcome(Unsupported{reason}) : Skipped{reason}};
}

}  // namespace

FailureOrigin find_origin(const std::vector<RankEnding>& ranks) {
  const RankEnding& first = *std::ranges::max_element(ranks, {}, gravity_of);
  const Gravity worst = gravity_of(first);
  if (worst == Gravity::Declined) return {refusal_of(first, ranks)};
  if (worst == Gravity::Stranded) return {{broken_worker(cause::BrokenWorker::Trouble::OutOfStep, "")}};

  FailureOrigin origin{first.completion};
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    if (gravity_of(ranks[rank]) != worst) continue;
    Failure& failure = origin.culprits[rank] = *ranks[rank].completion.failure();
    failure.rank = rank;
    if (auto* hang = std::get_if<cause::Hang>(&failure.cause)) {
      hang->suspended = worst == Gravity::Suspended;
      add_circumstances(*hang, ranks);
    }
  }
  origin.completion.setback = origin.culprits.begin()->second;
  return origin;
}

}  // namespace moecheck
