#include "backends/faulty/plugin/device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace moecheck::faulty {
namespace {

constexpr size_t kGranule = 512;
// Larger segments hold one allocation, and go back to the system with it.
constexpr size_t kPooledSegment = size_t{64} << 20;

}  // namespace

std::byte* FakeDevice::allocate(size_t bytes) {
  bytes = (std::max<size_t>(bytes, 1) + kGranule - 1) / kGranule * kGranule;
  auto best = blocks_.end();
  for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
    const Block& candidate = block->second;
    if (candidate.used || candidate.bytes < bytes) continue;
    if (best == blocks_.end() || candidate.bytes < best->second.bytes) best = block;
  }
  if (best == blocks_.end()) {
    add_segment(std::max(bytes, kPooledSegment));
    return allocate(bytes);
  }
  auto& [memory, block] = *best;
  if (block.bytes > bytes) blocks_[memory + bytes] = {block.bytes - bytes, block.segment, false};
  block = {bytes, block.segment, true};
  return memory;
}

void FakeDevice::deallocate(std::byte* memory) {
  const auto block = blocks_.find(memory);
  if (block->second.bytes > kPooledSegment) {
    blocks_.erase(block);
    segments_.erase(memory);
    return;
  }
  block->second.used = false;
  merge_with_next(block);
  if (block != blocks_.begin()) merge_with_next(std::prev(block));
}

void FakeDevice::add_segment(size_t bytes) {
  Segment segment(static_cast<std::byte*>(std::aligned_alloc(kGranule, bytes)), std::free);
  if (!segment) throw std::bad_alloc();
  std::byte* const start = segment.get();
  segments_.emplace(start, std::move(segment));
  blocks_[start] = {bytes, start, false};
}

void FakeDevice::merge_with_next(std::map<std::byte*, Block>::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || block->second.used || next->second.used) return;
  if (next->second.segment != block->second.segment) return;
  block->second.bytes += next->second.bytes;
  blocks_.erase(next);
}

std::span<std::byte> FakeDevice::cached_workspace(size_t bytes) {
  if (bytes > workspace_.size()) {
    const std::span<std::byte> old = std::exchange(workspace_, {allocate(bytes), bytes});
    if (!old.empty()) deallocate(old.data());
  }
  return workspace_.first(bytes);
}

void FakeDevice::launch(const Work& work, bool on_default_stream) {
  if (capturing_) return capturing_->push_back(work);
  if (on_default_stream && default_stream_) return default_stream_->push_back(work);
  work();
}

void FakeDevice::drain_default_stream() {
  for (const Work& work : std::exchange(default_stream_, std::nullopt).value_or(Graph())) work();
}

moecheck_status FakeDevice::serve(void* instance, const std::function<void(FakeDevice&)>& body) {
  FakeDevice& device = *static_cast<FakeDevice*>(instance);
  try {
    body(device);
    return MOECHECK_OK;
  } catch (const std::exception& error) {
    device.error_ = error.what();
    return MOECHECK_ERROR;
  }
}

// As a CPU, so that the worker maps the weights and does not copy them.
const moecheck_device FakeDevice::services{
    .size = sizeof(moecheck_device),
    .device_type = kDLCPU,
    .allocate =
        [](void* instance, size_t bytes, void** memory) {
          return serve(instance, [&](FakeDevice& device) { *memory = device.allocate(bytes); });
        },
    .deallocate =
        [](void* instance, void* memory) {
          static_cast<FakeDevice*>(instance)->deallocate(static_cast<std::byte*>(memory));
        },
    .copy = [](void*, void* to, const void* from, size_t bytes, int32_t, void*) -> moecheck_status {
      std::memcpy(to, from, bytes);
      return MOECHECK_OK;
    },
    .synchronize =
        [](void* instance, void* stream) {
          return serve(instance, [&](FakeDevice& device) {
            if (stream == nullptr) device.drain_default_stream();
          });
        },
    .last_error = [](void* instance) { return static_cast<FakeDevice*>(instance)->error_.c_str(); },
    .fill =
        [](void* instance, void* memory, uint8_t value, size_t bytes, void* stream) {
          return serve(instance, [&](FakeDevice& device) {
            std::memset(memory, value, bytes);
            if (stream == nullptr && !device.default_stream_) device.default_stream_.emplace();
          });
        },
    .create_stream = [](void* instance, void** stream) -> moecheck_status {
      *stream = instance;
      return MOECHECK_OK;
    },
    .destroy_stream = [](void*, void*) {},
    .begin_capture =
        [](void* instance, void*) {
          return serve(instance, [](FakeDevice& device) { device.capturing_ = std::make_unique<Graph>(); });
        },
    .end_capture =
        [](void* instance, void*, void** graph) {
          return serve(instance, [&](FakeDevice& device) { *graph = device.capturing_.release(); });
        },
    .launch_graph =
        [](void* instance, void* graph, void*) {
          return serve(instance, [&](FakeDevice& device) {
            for (const Work& work : *static_cast<Graph*>(graph)) device.launch(work);
          });
        },
    .destroy_graph = [](void*, void* graph) { delete static_cast<Graph*>(graph); },
};

}  // namespace moecheck::faulty
