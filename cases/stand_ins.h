// A suite cannot list every pair of formats, so the cases of standard schemes stand in for the others.
#pragma once

#include "cases/suite.h"

namespace moecheck {

// Adds to each group, in `scheme`, its cases of the standard scheme whose weights are most like these. Of the
// one whose activations are, it adds those that quantize alone or under static scales. A standard scheme
// gains nothing.
void add_cases_in(const Scheme& scheme, Suite& suite);

}  // namespace moecheck
