// The comparisons that a page offers without being asked.
#pragma once

#include "reports/compare/comparison.h"
#include "reports/dashboard/gates.h"

namespace moecheck {

// Each baseline and each last commit with the run that followed it, each backend with the best of the
// others, and each backend's first tactic with its other ones.
std::vector<TwoWayComparison> usual_comparisons(const std::vector<StoredRun>& runs, const Standing& standing,
                                                const std::vector<GatedRun>& gates, double process_noise);

}  // namespace moecheck
