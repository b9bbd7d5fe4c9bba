#pragma once

#include <string_view>

namespace moecheck {

std::string_view version();

}  // namespace moecheck
