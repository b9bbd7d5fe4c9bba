#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

std::vector<std::string> words_of(std::string_view text);
// So that letter case, spacing and the choice of '-' or '_' do not matter.
std::string folded_name(std::string_view name);

// Errors are full of brackets and question marks, so '*' is the only wildcard.
bool fits_wildcards(std::string_view pattern, const std::string& text);

}  // namespace moecheck
