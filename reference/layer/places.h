#pragma once

// Where the tokens and the experts of a layer lie: on which rank, and in which copy.

#include "reference/ops/problem.h"

namespace moecheck {

inline constexpr int64_t kNoRank = -1;

struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool holds(int64_t token) const { return token >= begin && token < end; }
};

// Returns the range of tokens that each rank owns. `collective` says how they are spread.
std::vector<TokenRange> token_ranges(const Collective& collective, int64_t tokens);

class ExpertLocator {
 public:
  // For a call of so many tokens.
  ExpertLocator(const LayerSpec& spec, const Problem& problem, int64_t tokens);

  // The copy of the routed expert `id` that serves this token.
  int64_t physical(int64_t token, int64_t id) const;
  // The index of a physical expert's weights, or -1 if they are on another rank.
  int64_t local(int64_t physical) const;
  // kNoRank unless the layer is collective.
  int64_t rank(int64_t physical) const;

 private:
  const LayerSpec& spec_;
  Tensor expert_map_;
  Tensor replica_counts_;
  Tensor replicas_;
  std::vector<TokenRange> ranges_;  // empty if the tokens are those of one rank
};

}  // namespace moecheck
