// Names a failure after the known fault that reproduces it.
#pragma once

#include <string>

#include "harness/check/examiner.h"

namespace moecheck {

// Such as "gate and up are swapped (gate-up-swapped)". Empty unless one fault alone explains the backend's
// outputs far better than a correct kernel does. Its cost is bounded: of a large layer it runs a few tokens.
std::optional<KnownFault> known_fault(const Case& test, const Examination& examination,
                                      Culprit culprit = Culprit::Unknown);

}  // namespace moecheck
