#pragma once

#include "harness/verdicts/bound/sum.h"

namespace moecheck {

// The most that legal arithmetic can add to the gain test of a whole row, in that test's units: every value
// of h moves as far as it can, and every error goes the same way.
double worst_gain_error(const BoundedLayer& layer, const Envelope& envelope, int64_t row);

}  // namespace moecheck
