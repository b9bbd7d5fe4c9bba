#pragma once

#include "harness/verdicts/lattice/route.h"

namespace moecheck {

// Runs the steps in certain arithmetic, on rows of `width` sums.
std::vector<Tally> prove_token_steps(std::span<const TokenStep> steps, std::vector<Tally> sums, int64_t width,
                                     const Accumulator& accumulator);

}  // namespace moecheck
