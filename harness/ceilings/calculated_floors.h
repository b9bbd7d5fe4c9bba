// The floors of devices that are not here, from their data sheets.
#pragma once

#include "harness/runs/selection.h"
#include "reports/hardware/data_sheet.h"
#include "reports/roofline.h"

namespace moecheck {

// Calculates the floor of each case that `bench` would time, on each device that `names` pick by name or
// architecture.
std::vector<CalculatedFloors> calculate_floors(const std::vector<std::string>& names,
                                               const Selection& selection, const Hardware& hardware);

std::string floors_text(const CalculatedFloors& floors);

}  // namespace moecheck
