// What a reader must know about the two sides, besides their points.
#pragma once

#include "reports/compare/comparison.h"
#include "reports/compare/point_pairs.h"

namespace moecheck {

ComparedSide describe_side(const std::vector<StoredRun>& runs, const SideToCompare& side);

// `timed` holds the pairs that have a ratio.
std::vector<ComparisonNote> caveats_of(const std::vector<StoredRun>& runs, const SideToCompare& a,
                                       const SideToCompare& b, const std::vector<PointPair>& timed);

}  // namespace moecheck
