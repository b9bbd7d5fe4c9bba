#pragma once

#include <optional>

#include "harness/backend/protocol/files.h"
#include "harness/backend/protocol/messages.h"
#include "harness/backend/worker/device.h"

namespace moecheck {

// The device's copy of a Region of a memory file, guards included.
class Buffer {
 public:
  Buffer(const PluginDevice& device, Region region);
  // For the workspace, whose Region has guards only.
  Buffer(const PluginDevice& device, Region region, int64_t bytes);
  // Uses the mapping itself, on a device that computes in host memory.
  Buffer(const PluginDevice& device, Region region, const std::shared_ptr<Mapping>& file);

  const Region& region() const { return region_; }
  std::byte* data() const { return begin() + region_.guard; }
  moecheck_tensor tensor() const;

  // These add to `spans`, and the caller transfers them. In a file, a guard has one value throughout.
  void load(const Mapping& file, Spans& spans, const Descriptor* source = nullptr) const;
  void store(const Mapping& file, Spans& spans) const;
  void load_guards(const Mapping& file, Spans& spans) const;
  void expect_guards(const Mapping& file, Spans& spans) const;
  void store_guards(const Mapping& file, Spans& spans) const;
  void poison(uint8_t value, Spans& spans) const;

  // The offset from data() of the first byte that differs from the file's.
  std::optional<int64_t> first_change(const Mapping& file, bool guards_only) const;

 private:
  std::byte* begin() const { return static_cast<std::byte*>(memory_.get()); }
  uint8_t guard_value(const Mapping& file) const {
    return std::to_integer<uint8_t>(*file.at(region_.begin()));
  }
  std::optional<int64_t> first_change_in(const Mapping& file, int64_t from, int64_t to) const;

  const PluginDevice* device_;
  Region region_;
  int64_t bytes_;
  DeviceHandle memory_;
};

std::vector<Buffer> allocate_all(const PluginDevice& device, const std::vector<Region>& regions);
std::vector<moecheck_tensor> tensors_of(const std::vector<Buffer>& buffers);

}  // namespace moecheck
