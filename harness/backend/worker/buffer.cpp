#include "harness/backend/worker/buffer.h"

#include <algorithm>

#include "harness/backend/protocol/pieces.h"
#include "harness/backend/worker/abi_values.h"

namespace moecheck {
namespace {

constexpr int64_t kCompareChunk = int64_t{8} << 20;

}  // namespace

Buffer::Buffer(const PluginDevice& device, Region region)
    : device_(&device),
      region_(std::move(region)),
      bytes_(region_.bytes),
      memory_(device.borrow(region_.extent())) {}

Buffer::Buffer(const PluginDevice& device, Region region, int64_t bytes)
    : device_(&device),
      region_(std::move(region)),
      bytes_(bytes),
      memory_(device.borrow(bytes + 2 * region_.guard)) {}

Buffer::Buffer(const PluginDevice& device, Region region, const std::shared_ptr<Mapping>& file)
    : device_(&device),
      region_(std::move(region)),
      bytes_(region_.bytes),
      memory_(file, file->at(region_.begin())) {}

moecheck_tensor Buffer::tensor() const { return abi_tensor(region_, data(), device_->location()); }

void Buffer::load(const Mapping& file, Spans& spans, const Descriptor* source) const {
  spans.upload(begin(), file.at(region_.begin()), region_.extent(), source, region_.begin());
}

void Buffer::store(const Mapping& file, Spans& spans) const {
  spans.download(file.at(region_.begin()), begin(), region_.extent());
}

void Buffer::load_guards(const Mapping& file, Spans& spans) const {
  for (std::byte* guard : {begin(), data() + bytes_}) spans.fill(guard, guard_value(file), region_.guard);
}

void Buffer::expect_guards(const Mapping& file, Spans& spans) const {
  for (std::byte* guard : {begin(), data() + bytes_}) spans.expect(guard, guard_value(file), region_.guard);
}

void Buffer::store_guards(const Mapping& file, Spans& spans) const {
  spans.download(file.at(region_.begin()), begin(), region_.guard);
  spans.download(file.at(region_.offset + region_.bytes), data() + bytes_, region_.guard);
}

void Buffer::poison(uint8_t value, Spans& spans) const { spans.fill(data(), value, bytes_); }

std::optional<int64_t> Buffer::first_change(const Mapping& file, bool guards_only) const {
  if (!guards_only) return first_change_in(file, -region_.guard, bytes_ + region_.guard);
  const std::optional<int64_t> before = first_change_in(file, -region_.guard, 0);
  return before ? before : first_change_in(file, bytes_, bytes_ + region_.guard);
}

std::optional<int64_t> Buffer::first_change_in(const Mapping& file, int64_t from, int64_t to) const {
  // Kept, because new pages would cost more than the copies.
  static std::vector<std::byte> chunk;
  chunk.resize(std::max(std::ssize(chunk), std::min(to - from, kCompareChunk)));
  for (int64_t at = from; at < to; at += kCompareChunk) {
    const int64_t count = std::min(kCompareChunk, to - at);
    Spans spans;
    spans.download(chunk.data(), data() + at, count);
    device_->transfer(spans);
    const std::byte* expected = file.at(region_.offset + at);
    if (same_bytes(expected, chunk.data(), count)) continue;
    return at + (std::mismatch(expected, expected + count, chunk.data()).first - expected);
  }
  return std::nullopt;
}

std::vector<Buffer> allocate_all(const PluginDevice& device, const std::vector<Region>& regions) {
  std::vector<Buffer> buffers;
  buffers.reserve(regions.size());
  for (const Region& region : regions) buffers.emplace_back(device, region);
  return buffers;
}

std::vector<moecheck_tensor> tensors_of(const std::vector<Buffer>& buffers) {
  std::vector<moecheck_tensor> tensors;
  tensors.reserve(buffers.size());
  for (const Buffer& buffer : buffers) tensors.push_back(buffer.tensor());
  return tensors;
}

}  // namespace moecheck
