// Chooses the strongest verdict that a case and a profile allow.
#pragma once

#include <string>

#include "harness/verdicts/judgement.h"

namespace moecheck {

// `outputs` holds the op's results, and any stages. `arch` is as in Evidence.
Judgement judge(const Case& test, const TensorMap& outputs, const Profile& profile, const std::string& arch);

// The routing that a layer's outputs were computed with, as far as it is known.
Routing routing_behind(const Problem& problem, const TensorMap& outputs);

}  // namespace moecheck
