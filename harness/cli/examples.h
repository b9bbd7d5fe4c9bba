#pragma once

#include <string>

namespace moecheck {

// Returns the examples that end a command's --help. For the program itself, `command` is "moecheck".
std::string examples_of(const std::string& command);

}  // namespace moecheck
