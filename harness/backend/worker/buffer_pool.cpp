#include "harness/backend/worker/buffer_pool.h"

#include <algorithm>

namespace moecheck {
namespace {

constexpr size_t kLeastSparesThatFit = 8;
constexpr size_t kMostSpares = 512;

}  // namespace

DeviceHandle BufferPool::take(size_t bytes) {
  const auto found = std::ranges::find(spares_, bytes, &Spare::bytes);
  if (found == spares_.end()) return nullptr;
  DeviceHandle memory = std::move(found->memory);
  spares_.erase(found);
  bytes_ -= bytes;
  return memory;
}

DeviceHandle BufferPool::lend(DeviceHandle memory, size_t bytes) {
  if (bytes > most_bytes_ / kLeastSparesThatFit) return memory;
  void* address = memory.get();
  return {address,
          [this, spare = Spare{std::move(memory), bytes}](void*) mutable { keep(std::move(spare)); }};
}

void BufferPool::keep(Spare spare) {
  bytes_ += spare.bytes;
  spares_.push_front(std::move(spare));
  while (bytes_ > most_bytes_ || spares_.size() > kMostSpares) {
    bytes_ -= spares_.back().bytes;
    spares_.pop_back();
  }
}

}  // namespace moecheck
