// The built-in hardware table, and the files that --hardware names. docs/timing.md gives their format.
#pragma once

#include <string>

#include "reports/hardware/data_sheet.h"
#include "reports/summary.h"

namespace moecheck {

// `file` is empty, a table, or a stored run or its folder. Refuses anything else, naming the cause.
Hardware load_hardware(const std::string& file = "");

// The built-in table for a terminal, and the notes and sources that go below it.
Table hardware_rows();
std::string hardware_notes();

}  // namespace moecheck
