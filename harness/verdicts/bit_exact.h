#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// A `moe_layer` under a complete profile: `out`, and each stage after routing that the backend exposes, must
// have the reference's bits. A failure names the first stage that does not.
Judgement judge_bit_exact(const Submission& submission);

}  // namespace moecheck
