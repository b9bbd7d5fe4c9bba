#pragma once

#include <string>

namespace moecheck {

// For the end of a command's --help. The program itself is "moecheck".
std::string examples_of(const std::string& command);

}  // namespace moecheck
