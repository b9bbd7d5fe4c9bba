#pragma once

#include <list>
#include <memory>

namespace moecheck {

// Something on the device, released with its last copy.
using DeviceHandle = std::shared_ptr<void>;

// Small allocations that earlier calls are done with, kept because a driver takes longer to make and free one
// than a kernel takes to run. One is reused only at its exact size, so a sanitizer still knows its bounds.
class BufferPool {
 public:
  explicit BufferPool(size_t most_bytes) : most_bytes_(most_bytes) {}
  // Null if there is none of that size.
  DeviceHandle take(size_t bytes);
  // A handle that gives the memory to the pool, which must outlive it.
  DeviceHandle lend(DeviceHandle memory, size_t bytes);

 private:
  struct Spare {
    DeviceHandle memory;
    size_t bytes;
  };

  void keep(Spare spare);

  std::list<Spare> spares_;  // the newest first
  size_t bytes_ = 0;
  size_t most_bytes_;
};

}  // namespace moecheck
