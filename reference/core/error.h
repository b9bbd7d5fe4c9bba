#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace moecheck {

// The user's request or file is wrong. The message names the cause and, if it can, what would work.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

// Text from a file, cut short and without control characters, so that a message stays on one line.
inline std::string printable(std::string_view text, size_t longest = 200) {
  std::string shown(text.substr(0, longest));
  for (char& letter : shown) {
    if (static_cast<unsigned char>(letter) < 0x20 || letter == 0x7F) letter = '?';
  }
  return text.size() > longest ? shown + "..." : shown;
}

}  // namespace moecheck
