#include "harness/backend/worker/hold_up.h"

namespace moecheck {
namespace {

constexpr int kFewestFills = 10;
constexpr int64_t kBytesReadInAFill = 150'000;
constexpr int kFillsOfAHoldUp = 128;

}  // namespace

HoldUp::HoldUp(const PluginDevice& device, std::optional<int64_t> brief_for) : device_(&device) {
  const int64_t fills = brief_for ? kFewestFills + *brief_for / kBytesReadInAFill : kFillsOfAHoldUp;
  if (fills >= kFillsOfAHoldUp || !device.has_events()) {
    device.occupy(PluginDevice::OtherStream::Default, kFillsOfAHoldUp);
    return;
  }
  start_ = device.create_event();
  stop_ = device.create_event();
  device.record(start_, PluginDevice::OtherStream::Default);
  device.occupy(PluginDevice::OtherStream::Default, static_cast<int>(fills));
  device.record(stop_, PluginDevice::OtherStream::Default);
}

bool HoldUp::end() const {
  const DeviceHandle read = start_ ? device_->create_event() : nullptr;
  if (read) device_->record(read);
  device_->wait_for(PluginDevice::OtherStream::Default);
  if (!read) return true;
  device_->synchronize();
  return device_->elapsed_us(start_, read) < device_->elapsed_us(start_, stop_);
}

}  // namespace moecheck
