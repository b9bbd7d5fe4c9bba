#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

// The words that shell_command() made `command` of.
std::vector<std::string> shell_words(std::string_view command);

}  // namespace moecheck
