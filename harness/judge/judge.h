// Chooses the strongest verdict that a case and a profile allow.
#pragma once

#include <string>

#include "harness/verdicts/judgement.h"

namespace moecheck {

// `outputs` holds the op's results, and any stages. `arch` and `tokens` are as in Submission; only layers
// heed `tokens`.
Judgement judge(const Case& test, const TensorMap& outputs, const Profile& profile, const std::string& arch,
                std::optional<std::vector<int64_t>> tokens = {});

// The tokens that judge() compares of a layer whose routing is given or shown.
std::vector<int64_t> compared_tokens(const Case& test, const TensorMap& outputs, const Profile& profile,
                                     const std::string& arch);

// The routing that a layer's outputs were computed with, as far as it is known.
Routing routing_behind(const Problem& problem, const TensorMap& outputs);

}  // namespace moecheck
