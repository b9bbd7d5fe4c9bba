// The lattice verdict: on data where no legal kernel rounds, every one must give the same bits.
#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges a `moe_layer` or a `gemm`. Which outputs no legal kernel can round is worked out from the data and
// the declared profile, never taken from the recipe, and only those count. Skipped when too few of them are
// left, or when nearly all are zero: another verdict must then decide.
Judgement judge_lattice(const Evidence& evidence);

}  // namespace moecheck
