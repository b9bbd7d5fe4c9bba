#include "harness/backend/worker/service_trial.h"

#include <fmt/core.h>

#include <numeric>
#include <optional>

#include "harness/backend/worker/refusal.h"

namespace moecheck {
namespace {

// More than a block of threads is likely to cover, and no multiple of a vector's width.
constexpr size_t kTrialBytes = 70'002;
constexpr uint8_t kTrialValue = 0x5A;

void require_answer(std::string_view service, bool found_equal, std::optional<size_t> changed) {
  if (found_equal != changed.has_value()) return;
  throw Refusal(
      ReplyStatus::Error,
      changed ? fmt::format("its {}() overlooks a change in byte {} of {}", service, *changed, kTrialBytes)
              : fmt::format("its {}() finds a difference where there is none", service));
}

void try_copies(const PluginDevice& device) {
  std::vector<uint8_t> sent(kTrialBytes);
  std::iota(sent.begin(), sent.end(), uint8_t{1});
  std::vector<uint8_t> returned(kTrialBytes);
  const DeviceHandle memory = device.allocate(kTrialBytes);
  const DeviceHandle other = device.allocate(kTrialBytes);
  // The second upload leaves nothing of the first where it was staged.
  for (const auto& [to, from] :
       {std::pair(memory.get(), sent.data()), std::pair(other.get(), returned.data())}) {
    Spans there;
    there.upload(to, from, kTrialBytes);
    device.transfer(there);
  }
  Spans back;
  back.download(returned.data(), memory.get(), kTrialBytes);
  device.transfer(back);
  if (returned != sent)
    throw Refusal(ReplyStatus::Error, "bytes that were copied to its device came back changed");
}

void try_comparisons(const PluginDevice& device) {
  if (!device.can_compare() && !device.can_transfer()) return;
  std::vector<uint8_t> bytes(kTrialBytes, kTrialValue);
  const DeviceHandle model = device.allocate(kTrialBytes);
  const DeviceHandle other = device.allocate(kTrialBytes);
  device.upload(model.get(), bytes.data(), kTrialBytes);
  Spans spans;
  spans.expect(other.get(), kTrialValue, kTrialBytes);
  for (const std::optional<size_t> changed :
       {std::optional<size_t>(), {0}, {kTrialBytes / 2}, {kTrialBytes - 1}}) {
    bytes.assign(kTrialBytes, kTrialValue);
    if (changed) bytes[*changed] ^= 1;
    device.upload(other.get(), bytes.data(), kTrialBytes);
    if (device.can_compare())
      require_answer("equal", device.equal(model.get(), other.get(), kTrialBytes), changed);
    if (device.can_transfer()) require_answer("transfer", device.transfer(spans), changed);
  }
}

}  // namespace

void try_services(const PluginDevice& device) {
  try_copies(device);
  try_comparisons(device);
}

}  // namespace moecheck
