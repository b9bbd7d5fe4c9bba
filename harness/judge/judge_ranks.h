#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges each rank of a collective case on its own rows. The whole fails as the first rank that fails.
Judgement judge_ranks(const Case& whole, const TensorMap& outputs, const Profile& profile,
                      const std::string& arch);

}  // namespace moecheck
