#include "harness/worker/plugin/canaries.h"

#include <algorithm>

#include "harness/worker/protocol/filled.h"

namespace moecheck {
namespace {

constexpr size_t kSmallestCanary = 512;
constexpr size_t kLargestCanary = size_t{4} << 20;
// Small and finite in every float type, so that even adding to it changes it.
constexpr uint8_t kCanaryByte = 0xA5;

}  // namespace

Canaries::Canaries(const PluginDevice& device) : device_(&device) {
  for (size_t bytes = kSmallestCanary; bytes <= kLargestCanary; bytes *= 2) {
    canaries_.push_back({device.allocate(bytes), bytes});
    device.fill(canaries_.back().memory.get(), kCanaryByte, bytes);
  }
}

bool Canaries::intact() const {
  // Kept, because new pages would cost more than the copies.
  static std::vector<std::byte> copy(kLargestCanary);
  return std::ranges::all_of(canaries_, [&](const Canary& canary) {
    device_->download(copy.data(), canary.memory.get(), canary.bytes);
    return is_filled_with(std::span(copy).first(canary.bytes), std::byte{kCanaryByte});
  });
}

}  // namespace moecheck
