#pragma once

#include <fmt/core.h>

#include <stdexcept>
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

}  // namespace moecheck
