#include "harness/freed_memory.h"

#include <malloc.h>

#include <algorithm>
#include <mutex>

namespace moecheck {

void keep_freed_memory(double bytes) {
  constexpr int kLargestHeapBlock = 32 << 20;  // glibc allows no more
  static std::mutex changing;
  static double kept = 0;
  const std::scoped_lock lock(changing);
  if (bytes <= kept) return;
  kept = bytes;
  mallopt(M_MMAP_THRESHOLD, kLargestHeapBlock);
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min(bytes, 1e9)));
}

}  // namespace moecheck
