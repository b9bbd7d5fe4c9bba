// The lattice verdict: on data where no legal kernel rounds, every one must give the same bits.
#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges a `moe_layer` or a `gemm`. Which outputs no legal kernel can round is worked out from the data and
// the declared profile, never taken from the recipe, and only those count. Skipped when too few of them are
// left, or when nearly all are zero: another verdict must then decide.
Judgement judge_lattice(const Submission& submission);

// On lattice data the lattice decides, and `bound` may still fail the outputs that it leaves uncertified. On
// other data, or where the lattice is skipped, `bound` decides.
Judgement judge_lattice_first(const Submission& submission, Judgement (*bound)(const Submission&));

}  // namespace moecheck
