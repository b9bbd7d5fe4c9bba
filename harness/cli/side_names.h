// What the A and B of `moecheck compare` mean among some runs.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "reports/compare/sides.h"

namespace moecheck {

struct NamedSide {
  KernelChoice choice;
  std::vector<size_t> runs;  // indices, ascending
};

// Each is KERNELS, LABEL, @LABEL or KERNELS@LABEL. KERNELS is "best", or a list of BACKEND and
// BACKEND/TACTIC. A side that names no kernel takes the other's.
std::array<NamedSide, 2> sides_named(const std::string& a, const std::string& b,
                                     const std::vector<StoredRun>& runs);

}  // namespace moecheck
