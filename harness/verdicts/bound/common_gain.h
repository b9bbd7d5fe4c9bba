// A test for a gain that all rows share. docs/bound.md has the reasoning.
#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// For a layer that has passed the bound with `evidence`, where no probe can be sent. Nothing unless it fails.
std::optional<Judgement> find_common_gain(const Submission& submission, const Evidence& evidence);

}  // namespace moecheck
