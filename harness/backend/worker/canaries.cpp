#include "harness/backend/worker/canaries.h"

#include "harness/backend/regions.h"

namespace moecheck {
namespace {

constexpr size_t kSmallestCanary = 512;
constexpr size_t kLargestCanary = size_t{4} << 20;

}  // namespace

Canaries::Canaries(const PluginDevice& device) : device_(&device) {
  const auto value = std::to_integer<uint8_t>(kWriteGuard);
  Spans fills;
  for (size_t bytes = kSmallestCanary; bytes <= kLargestCanary; bytes *= 2) {
    void* memory = buffers_.emplace_back(device.allocate(bytes)).get();
    fills.fill(memory, value, bytes);
    expected_.expect(memory, value, bytes);
  }
  device.transfer(fills);
}

}  // namespace moecheck
