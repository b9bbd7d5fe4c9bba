#pragma once

#include "harness/verdicts/probe/legal_values.h"
#include "reference/functions/activation.h"

namespace moecheck {

// h before it is stored, under every legal way to compute and round the activation. An ungated one ignores
// `u`.
LegalValues activation_values(const Activation& activation, const Grid& dtype, const LegalValues& g,
                              const LegalValues& u);

}  // namespace moecheck
