#include "reference/layer/places.h"

#include <algorithm>

namespace moecheck {
namespace {

constexpr uint32_t kKnuthMultiplier = 2654435769;

int64_t share_of_rank(Spread spread, int64_t rank, int64_t ranks) {
  switch (spread) {
    case Spread::Ramp:
      return rank + 1;
    case Spread::Gap:
      return rank == 1 ? 0 : rank + 1;
    case Spread::Last:
      return rank == ranks - 1 ? 1 : 0;
    default:
      return 1;
  }
}

}  // namespace

std::vector<TokenRange> token_ranges(const Collective& collective, int64_t tokens) {
  const int64_t ranks = collective.ranks;
  std::vector<int64_t> shares_before{0};
  for (int64_t rank = 0; rank < ranks; ++rank)
    shares_before.push_back(shares_before.back() + share_of_rank(collective.spread.value(), rank, ranks));
  const auto boundary = [&](int64_t rank) { return tokens * shares_before[rank] / shares_before.back(); };
  std::vector<TokenRange> ranges(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) ranges[rank] = {boundary(rank), boundary(rank + 1)};
  return ranges;
}

ExpertLocator::ExpertLocator(const LayerSpec& spec, const Problem& problem, int64_t tokens)
    : spec_(spec),
      expert_map_(problem.find("expert_map")),
      replica_counts_(problem.find("replica_counts")),
      replicas_(problem.find("replicas")) {
  if (spec.collective && spec.collective->spread) ranges_ = token_ranges(*spec.collective, tokens);
}

int64_t ExpertLocator::physical(int64_t token, int64_t id) const {
  if (spec_.redundant == 0) return id;
  const auto home = std::ranges::upper_bound(ranges_, token, {}, &TokenRange::end);
  auto key = static_cast<uint32_t>(home == ranges_.end() ? token : token - home->begin);
  if (spec_.replica_choice == ReplicaChoice::Hash) key *= kKnuthMultiplier;
  return replicas_
      .values<int32_t>()[id * replicas_.dim(1) + int64_t{key} % replica_counts_.values<int32_t>()[id]];
}

int64_t ExpertLocator::local(int64_t physical) const {
  return expert_map_ ? expert_map_.values<int32_t>()[physical] : physical;
}

int64_t ExpertLocator::rank(int64_t physical) const {
  if (!spec_.collective) return kNoRank;
  const int64_t ranks = spec_.collective->ranks;
  if (spec_.collective->placement == Placement::RoundRobin) return physical % ranks;
  // The first ranks hold one more each, until none is left over.
  const int64_t share = spec_.physical_experts() / ranks;
  const int64_t left_over = spec_.physical_experts() % ranks;
  return physical < left_over * (share + 1) ? physical / (share + 1) : (physical - left_over) / share;
}

}  // namespace moecheck
