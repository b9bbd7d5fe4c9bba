#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

std::vector<std::string> words_of(std::string_view text);
// So that letter case, spacing and the choice of '-' or '_' do not matter.
std::string folded_name(std::string_view name);

}  // namespace moecheck
