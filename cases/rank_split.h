// A collective case is a whole layer whose parameters say how its tokens and experts lie on the ranks.
#pragma once

#include <string>
#include <vector>

#include "cases/case.h"
#include "reference/layer/places.h"

namespace moecheck {

// 0 for a case that is not collective, or is one rank's part of one.
int64_t rank_count(const Problem& problem);

// Returns the range of tokens that each rank owns.
std::vector<TokenRange> token_ranges(const Problem& problem);
// The tokens of the rank that has most; all of them if the case is not collective.
int64_t most_tokens_of_a_rank(const Problem& problem);

// What a rank is given: its tokens, its experts, and all other weights.
Case given_to_rank(const Case& whole, int64_t rank);
// What a rank is judged on, unless the ranks share a scale: the whole layer, on its tokens alone.
Case judged_on_rank(const Case& whole, int64_t rank);

// Outputs and stages that every rank gave, as those of the whole case, and back.
TensorMap join_outputs(const Problem& whole, const std::vector<TensorMap>& by_rank);
TensorMap outputs_of_rank(const Problem& whole, const TensorMap& outputs, int64_t rank);

// A case's line as that rank's result has it.
std::string line_with_rank(const Case& whole, int64_t rank);

}  // namespace moecheck
