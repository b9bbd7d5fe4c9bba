// A test for a gain that all rows share. docs/verdicts.md has the reasoning.
#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Tests a layer that has passed the bound with `evidence`, where no probe can be sent. Returns nothing unless
// it fails.
std::optional<Judgement> find_common_gain(const Submission& submission, const Evidence& evidence);

}  // namespace moecheck
