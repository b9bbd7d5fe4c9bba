#pragma once

#include "cases/generate/case_line.h"

namespace moecheck {

// The line's layer with its real routing and shapes, but no values in x or the experts: enough to count its
// work, at once.
Problem outline_layer(const CaseLine& line);

}  // namespace moecheck
