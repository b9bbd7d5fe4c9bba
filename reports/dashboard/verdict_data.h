// Gates and comparisons as the page's scripts take them.
#pragma once

#include "reports/compare/comparison.h"
#include "reports/dashboard/datum.h"
#include "reports/dashboard/gates.h"

namespace moecheck {

Datum gate_datum(const GatedRun& gate);
Datum comparison_datum(const TwoWayComparison& comparison);

}  // namespace moecheck
