#pragma once

#include <cstring>
#include <span>

namespace moecheck {

// At the speed of memcmp, since every call checks its guards.
inline bool is_filled_with(std::span<const std::byte> bytes, std::byte value) {
  return bytes.empty() ||
         (bytes.front() == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace moecheck
