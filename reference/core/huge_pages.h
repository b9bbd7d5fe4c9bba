#pragma once

#include <sys/mman.h>

#include <memory>
#include <vector>

namespace moecheck {

// A large block is often written only once, and a fault for each small page then costs more than the writing.
inline void prefer_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

template <typename T>
std::vector<T> vector_on_huge_pages(size_t count) {
  std::vector<T> values;
  values.reserve(count);
  prefer_huge_pages(values.data(), count * sizeof(T));
  values.resize(count);
  return values;
}

}  // namespace moecheck
