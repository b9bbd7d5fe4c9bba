#include "harness/ranks/blame.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "harness/diagnose/wrong_elements.h"

namespace moecheck {
namespace {

// Each may bring about those before it in other ranks.
enum class Gravity : uint8_t { None, Stranded, Declined, Hung, Raised, Suspended, Broke };

Gravity gravity_of(const RankEnding& rank) {
  const Completion& completion = rank.completion;
  if (completion.ok()) return Gravity::None;
  if (rank.stranded) return Gravity::Stranded;
  if (!is_failure(completion.status)) return Gravity::Declined;
  if (completion.status == Status::Timeout) return rank.stopped ? Gravity::Suspended : Gravity::Hung;
  return completion.returned_error ? Gravity::Raised : Gravity::Broke;
}

// One rank that hangs makes all wait, and so does one that returns too early: say what each did.
std::string hang_circumstances(const std::vector<RankEnding>& ranks) {
  std::set<int64_t> hung;
  std::set<int64_t> answered;
  std::set<int64_t> empty;
  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    (ranks[rank].completion.status == Status::Timeout ? hung : answered).insert(rank);
    if (ranks[rank].tokens == 0) empty.insert(rank);
  }
  std::string text = answered.empty()
                         ? "; no rank answered"
                         : fmt::format("; {} answered, and {} did not", describe_set("rank", answered),
                                       describe_set("rank", hung));
  if (!empty.empty()) text += fmt::format("; {} had no tokens", describe_set("rank", empty));
  return text;
}

}  // namespace

Blame lay_blame(const std::vector<RankEnding>& ranks) {
  const RankEnding& first = *std::ranges::max_element(ranks, {}, gravity_of);
  const Gravity worst = gravity_of(first);
  Blame blame{first.completion};
  // Summaries count refusals by their reason, which should not vary with the rank.
  const auto says_the_same = [&](const RankEnding& rank) {
    return rank.completion.message == first.completion.message;
  };
  if (worst == Gravity::Declined && std::ranges::all_of(ranks, says_the_same)) return blame;

  for (int64_t rank = 0; rank < std::ssize(ranks); ++rank) {
    if (gravity_of(ranks[rank]) != worst) continue;
    std::string message = fmt::format("rank {}: {}", rank, ranks[rank].completion.message);
    const size_t line_end = std::min(message.find('\n'), message.size());
    if (worst == Gravity::Hung) message.insert(line_end, hang_circumstances(ranks));
    if (worst == Gravity::Suspended) message.insert(line_end, "; its process was suspended");
    blame.culprits[rank] = std::move(message);
  }
  blame.completion.message = blame.culprits.begin()->second;
  if (worst == Gravity::Stranded) blame.completion = {Status::Crash, "its ranks fell out of step"};
  return blame;
}

}  // namespace moecheck
