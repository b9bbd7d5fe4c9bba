#pragma once

#include <string>
#include <string_view>

namespace moecheck {

// A backend's text as plain_text(), so that it cannot drive a terminal. Past `limit` bytes its middle is left
// out.
std::string safe_text(std::string_view text, size_t limit = 8192);

}  // namespace moecheck
