#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// A `moe_layer` under a partial or open profile: `out` must lie within what the undeclared part of the legal
// space can add to the reference. Skipped when that is so much that zeros would pass.
//
// Open quantizers are tried in turn. They are named as "VARIANT", or as "X_VARIANT+ACT_VARIANT" where the two
// differ.
Judgement judge_bounded(const Submission& submission);

}  // namespace moecheck
