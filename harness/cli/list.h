#pragma once

#include <string>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

std::vector<std::string> list_topics();

// Prints every topic, or one. With `name`, prints that suite as JSON to copy and edit, or that backend's
// tactics.
ExitCode run_list(const std::string& topic, const std::string& name);

}  // namespace moecheck
