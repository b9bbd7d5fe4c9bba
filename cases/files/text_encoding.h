#pragma once

#include <string>
#include <string_view>

namespace moecheck {

// `bytes` as UTF-8 without a byte order mark, and with "\n" line ends. Refuses UTF-16 that is damaged.
std::string normalize_text(std::string_view bytes);

// Text from a file, cut short and without control characters, so that a terminal shows it as one line.
std::string printable(std::string_view text, size_t longest = 200);

}  // namespace moecheck
