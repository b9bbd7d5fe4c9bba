#include "harness/backend/worker/canaries.h"

#include <algorithm>
#include <cstring>

#include "harness/backend/regions.h"

namespace moecheck {
namespace {

constexpr size_t kSmallestCanary = 512;
constexpr size_t kLargestCanary = size_t{4} << 20;

}  // namespace

Canaries::Canaries(const PluginDevice& device) : device_(&device) {
  for (size_t bytes = kSmallestCanary; bytes <= kLargestCanary; bytes *= 2) {
    canaries_.push_back({device.allocate(bytes), bytes});
    device.fill(canaries_.back().memory.get(), std::to_integer<uint8_t>(kWriteGuard), bytes);
  }
}

bool Canaries::intact() const {
  if (device_->can_compare()) {
    // It is filled only now, so the replay cannot have touched it.
    const DeviceHandle model = device_->allocate(kLargestCanary);
    device_->fill(model.get(), std::to_integer<uint8_t>(kWriteGuard), kLargestCanary);
    return std::ranges::all_of(canaries_, [&](const Canary& canary) {
      return device_->equal(canary.memory.get(), model.get(), canary.bytes);
    });
  }
  // Kept, because new pages would cost more than the copies.
  static const std::vector<std::byte> filled(kLargestCanary, kWriteGuard);
  static std::vector<std::byte> copy(kLargestCanary);
  return std::ranges::all_of(canaries_, [&](const Canary& canary) {
    device_->download(copy.data(), canary.memory.get(), canary.bytes);
    return std::memcmp(copy.data(), filled.data(), canary.bytes) == 0;
  });
}

}  // namespace moecheck
