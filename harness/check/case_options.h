#pragma once

#include "reference/ops/problem.h"
#include "reports/layer_option.h"

namespace moecheck {

// What a layer asks of a kernel. Just Plain if nothing special, and empty for another op.
std::vector<LayerOption> options_of(const Problem& problem);

}  // namespace moecheck
