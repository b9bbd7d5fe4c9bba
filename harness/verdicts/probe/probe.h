// The probe verdict: where the weights are sparse, each output must be one of the few values that legal
// arithmetic gives.
#pragma once

#include "harness/verdicts/judgement.h"
#include "harness/verdicts/probe/route_values.h"

namespace moecheck {

// The legal values are worked out from the data, never taken from the recipe. Skipped if the weights are not
// sparse, the layer has a step that it does not model, or too few outputs are held closely: another verdict
// must then decide.
Judgement judge_probe(const Submission& submission, const std::optional<TrialGain>& gain = {});

}  // namespace moecheck
