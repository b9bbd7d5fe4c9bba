// A backend's device services, with host memory standing in for those that it leaves out.
#pragma once

#include <moecheck/backend.h>

#include <functional>
#include <memory>

#include "harness/backend/worker/buffer_pool.h"
#include "harness/backend/worker/spans.h"
#include "reference/core/params.h"

namespace moecheck {

// Members throw Refusal when a service fails.
class PluginDevice {
 public:
  PluginDevice(const moecheck_device& services, void* instance, int index, size_t pool_bytes);

  DLDevice location() const { return location_; }
  void* stream() const { return stream_.get(); }
  bool is_host() const { return location_.device_type == kDLCPU; }
  bool has_events() const { return services_.create_event != nullptr; }
  bool has_graphs() const { return services_.begin_capture != nullptr; }
  bool has_streams() const { return services_.create_stream != nullptr && services_.fill != nullptr; }
  bool can_compare() const { return services_.equal != nullptr; }
  bool can_transfer() const { return services_.transfer != nullptr; }
  bool can_flush() const { return services_.flush_cache != nullptr; }

  DeviceHandle allocate(size_t bytes) const;
  // The same, but it may be memory that an earlier call had.
  DeviceHandle borrow(size_t bytes) const;
  // Waits for the stream. Returns when all are done, with whether every expected byte was found.
  bool transfer(const Spans& spans) const;
  void upload(void* to, const void* from, size_t bytes) const;
  void download(void* to, const void* from, size_t bytes) const;
  void fill(void* memory, uint8_t value, size_t bytes) const;
  void synchronize() const;
  bool equal(const void* first, const void* second, size_t bytes) const;

  // These need has_streams(). They queue work on the default stream or on a second one: fills, each of which
  // takes an H100 about 45 µs.
  enum class OtherStream : uint8_t { Default, Second };
  void occupy(OtherStream other, int fills) const;
  void wait_for(OtherStream other) const;

  DeviceHandle create_event() const;
  void record(const DeviceHandle& event) const;
  void record(const DeviceHandle& event, OtherStream other) const;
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
  moecheck_status pin_at_least(size_t bytes) const;
  void* handle_of(OtherStream other) const;
  bool holds_only(const void* memory, uint8_t value, size_t bytes) const;
  void copy(void* to, const void* from, size_t bytes, int32_t direction) const;
  DeviceHandle own(void* thing, void (*destroy)(void*, void*)) const;

  moecheck_device services_;
  void* instance_;
  DLDevice location_;
  DeviceHandle stream_;
  mutable DeviceHandle pinned_;
  mutable size_t pinned_bytes_ = 0;
  mutable BufferPool pool_;
  // Made when they are first needed.
  mutable DeviceHandle second_stream_;
  mutable DeviceHandle scratch_;
};

}  // namespace moecheck
