#pragma once

#include <vector>

#include "harness/verdicts/probe/legal_values.h"
#include "reference/functions/activation.h"

namespace moecheck {

// Computes h, before it is stored, from a row of z, under every legal way to compute and round the
// activation.
std::vector<LegalValues> activation_values(const Activation& activation, const Grid& dtype,
                                           std::span<const LegalValues> z);

}  // namespace moecheck
