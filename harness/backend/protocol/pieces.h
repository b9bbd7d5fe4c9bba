#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace moecheck {

// Calls work(offset, count) on pieces of so many bytes, on a few threads if they are many: the device waits
// while a tensor is copied or compared. Each piece starts at a multiple of a page. `work` must not throw.
// The calling thread does `meanwhile` before it joins in.
void in_pieces(int64_t bytes, const std::function<void(int64_t, int64_t)>& work,
               const std::function<void()>& meanwhile = {});

bool same_bytes(const std::byte* first, const std::byte* second, int64_t bytes);

}  // namespace moecheck
