// A backend's device services, with host memory standing in for those that it leaves out.
#pragma once

#include <moecheck/backend.h>

#include <functional>
#include <memory>

#include "reference/core/params.h"

namespace moecheck {

// Something on the device, released with its last copy.
using DeviceHandle = std::shared_ptr<void>;

// Members throw Refusal when a service fails.
class PluginDevice {
 public:
  PluginDevice(const moecheck_device& services, void* instance, int index);

  DLDevice location() const { return location_; }
  void* stream() const { return stream_.get(); }
  bool is_host() const { return location_.device_type == kDLCPU; }
  bool has_events() const { return services_.create_event != nullptr; }
  bool has_graphs() const { return services_.begin_capture != nullptr; }
  bool has_streams() const { return services_.create_stream != nullptr && services_.fill != nullptr; }
  bool can_compare() const { return services_.equal != nullptr; }
  bool can_flush() const { return services_.flush_cache != nullptr; }

  DeviceHandle allocate(size_t bytes) const;
  void upload(void* to, const void* from, size_t bytes) const;
  void download(void* to, const void* from, size_t bytes) const;
  void fill(void* memory, uint8_t value, size_t bytes) const;
  void synchronize() const;
  bool equal(const void* first, const void* second, size_t bytes) const;

  // These need has_streams(). They queue some milliseconds of work, on the default stream or on a second one.
  enum class OtherStream : uint8_t { Default, Second };
  void occupy(OtherStream other) const;
  void wait_for(OtherStream other) const;

  DeviceHandle create_event() const;
  void record(const DeviceHandle& event) const;
  double elapsed_us(const DeviceHandle& start, const DeviceHandle& stop) const;

  DeviceHandle capture(const std::function<void()>& work) const;
  void launch(const DeviceHandle& graph) const;

  void flush_cache() const;
  Params read_state() const;  // empty if the device does not tell
  Params measure_ceilings() const;

 private:
  void check(moecheck_status status, std::string_view service) const;
  std::string last_error() const;
  DeviceHandle create_stream() const;
  void* handle_of(OtherStream other) const;
  void copy(void* to, const void* from, size_t bytes, int32_t direction) const;
  DeviceHandle own(void* thing, void (*destroy)(void*, void*)) const;

  moecheck_device services_;
  void* instance_;
  DLDevice location_;
  DeviceHandle stream_;
  // Made when they are first needed.
  mutable DeviceHandle second_stream_;
  mutable DeviceHandle scratch_;
};

}  // namespace moecheck
