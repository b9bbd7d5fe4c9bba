#pragma once

// A case as a batch of tokens.

#include <vector>

#include "cases/case.h"

namespace moecheck {

// A fused shared expert runs on the rank that owns a token's row, so a token may move only by this many.
int64_t ownership_period(const Problem& problem);

int64_t token_count(const Problem& problem);  // 0 for the op `layout`
// Whether that input or result has a row for each token.
bool is_per_token(const Problem& problem, std::string_view name);
// Whether a dynamic per-tensor scale ties each token's result to the others.
bool tokens_share_a_scale(const Problem& problem);
// Whether moving a token just moves its result.
bool results_follow_tokens(const Problem& problem);
// Whether a token means the same in any row.
bool can_move_tokens(const Problem& problem);

Case with_tokens(const Case& test, const std::vector<int64_t>& tokens);

}  // namespace moecheck
