#include "harness/backend/worker/device.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "harness/backend/worker/abi_values.h"
#include "harness/backend/worker/refusal.h"
#include "harness/backend/worker/staging.h"

namespace moecheck {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kFillChunk = size_t{4} << 20;
constexpr size_t kScratchBytes = size_t{128} << 20;
// Queuing takes this long only on a device that fills at once, as an emulator does. More fills gain nothing
// there.
constexpr std::chrono::milliseconds kLongestQueuing{100};

void use_host_memory(moecheck_device& services) {
  services.allocate = [](void*, size_t bytes, void** memory) -> moecheck_status {
    return posix_memalign(memory, kAlignment, bytes) == 0 ? MOECHECK_OK : MOECHECK_ERROR;
  };
  services.deallocate = [](void*, void* memory) { std::free(memory); };
  services.copy = [](void*, void* to, const void* from, size_t bytes, int32_t, void*) -> moecheck_status {
    std::memcpy(to, from, bytes);
    return MOECHECK_OK;
  };
  services.fill = [](void*, void* memory, uint8_t value, size_t bytes, void*) -> moecheck_status {
    std::memset(memory, value, bytes);
    return MOECHECK_OK;
  };
  services.synchronize = [](void*, void*) -> moecheck_status { return MOECHECK_OK; };
  services.last_error = [](void*) { return "out of memory"; };
}

template <typename... Functions>
void require_group(std::string_view group, bool optional, Functions... functions) {
  const size_t present = ((functions != nullptr ? 1 : 0) + ...);
  if (present == sizeof...(functions) || (optional && present == 0)) return;
  throw Refusal(ReplyStatus::Error,
                fmt::format("its moecheck_device lacks some of the functions for {}", group));
}

moecheck_device completed(moecheck_device table) {
  if (table.device_type == kDLCPU && table.allocate == nullptr) use_host_memory(table);
  require_group("memory", false, table.allocate, table.deallocate, table.copy, table.synchronize,
                table.last_error);
  require_group("streams", true, table.create_stream, table.destroy_stream);
  require_group("events", true, table.create_event, table.destroy_event, table.record_event,
                table.elapsed_us);
  require_group("graphs", true, table.begin_capture, table.end_capture, table.launch_graph,
                table.destroy_graph);
  require_group("transfers", true, table.allocate_pinned, table.deallocate_pinned, table.transfer);
  return table;
}

}  // namespace

PluginDevice::PluginDevice(const moecheck_device& services, void* instance, int index, size_t pool_bytes)
    : services_(completed(services)),
      instance_(instance),
      location_{static_cast<DLDeviceType>(services.device_type), services.device_type == kDLCPU ? 0 : index},
      pool_(is_host() ? 0 : pool_bytes) {
  if (services_.create_stream != nullptr) stream_ = create_stream();
  if (can_transfer()) check(pin_at_least(staging_bytes_for(0)), "allocate_pinned");
}

// If that fails, the memory that was pinned before stays.
moecheck_status PluginDevice::pin_at_least(size_t bytes) const {
  if (bytes <= pinned_bytes_) return MOECHECK_OK;
  void* memory = nullptr;
  const moecheck_status status = services_.allocate_pinned(instance_, bytes, &memory);
  if (status != MOECHECK_OK) return status;
  pinned_ = own(memory, services_.deallocate_pinned);
  pinned_bytes_ = bytes;
  return status;
}

DeviceHandle PluginDevice::create_stream() const {
  void* stream = nullptr;
  check(services_.create_stream(instance_, &stream), "create_stream");
  return own(stream, services_.destroy_stream);
}

DeviceHandle PluginDevice::allocate(size_t bytes) const {
  void* memory = nullptr;
  if (services_.allocate(instance_, bytes, &memory) != MOECHECK_OK) {
    throw Refusal(ReplyStatus::NoMemory, fmt::format("cannot allocate {} bytes: {}", bytes, last_error()));
  }
  return own(memory, services_.deallocate);
}

DeviceHandle PluginDevice::borrow(size_t bytes) const {
  DeviceHandle spare = pool_.take(bytes);
  return pool_.lend(spare ? std::move(spare) : allocate(bytes), bytes);
}

bool PluginDevice::transfer(const Spans& spans) const {
  if (can_transfer()) {
    pin_at_least(staging_bytes_for(spans.copied_bytes()));
    const std::span pinned(static_cast<std::byte*>(pinned_.get()), pinned_bytes_);
    return transfer_staged(spans, pinned, [&](std::span<const moecheck_span> batch) {
      int32_t as_expected = 0;
      check(services_.transfer(instance_, batch.data(), batch.size(), &as_expected, stream()), "transfer");
      return as_expected != 0;
    });
  }
  synchronize();
  bool as_expected = true;
  for (const moecheck_span& span : spans.list()) {
    if (span.action == MOECHECK_TO_DEVICE) upload(span.device, span.host, span.bytes);
    if (span.action == MOECHECK_TO_HOST) download(span.host, span.device, span.bytes);
    if (span.action == MOECHECK_FILL) fill(span.device, span.value, span.bytes);
    if (span.action == MOECHECK_EXPECT) as_expected &= holds_only(span.device, span.value, span.bytes);
  }
  synchronize();
  return as_expected;
}

bool PluginDevice::holds_only(const void* memory, uint8_t value, size_t bytes) const {
  // Kept, because new pages would cost more than the copy.
  static std::vector<uint8_t> copy;
  if (copy.size() < bytes) copy.resize(bytes);
  download(copy.data(), memory, bytes);
  return copy.front() == value &&
         std::equal(copy.begin() + 1, copy.begin() + static_cast<std::ptrdiff_t>(bytes), copy.begin());
}

void PluginDevice::upload(void* to, const void* from, size_t bytes) const {
  copy(to, from, bytes, MOECHECK_TO_DEVICE);
}

void PluginDevice::download(void* to, const void* from, size_t bytes) const {
  copy(to, from, bytes, MOECHECK_TO_HOST);
}

void PluginDevice::fill(void* memory, uint8_t value, size_t bytes) const {
  if (bytes == 0) return;
  if (services_.fill != nullptr)
    return check(services_.fill(instance_, memory, value, bytes, stream()), "fill");
  const std::vector<uint8_t> chunk(std::min(bytes, kFillChunk), value);
  for (size_t done = 0; done < bytes; done += chunk.size()) {
    upload(static_cast<std::byte*>(memory) + done, chunk.data(), std::min(chunk.size(), bytes - done));
  }
}

void PluginDevice::synchronize() const { check(services_.synchronize(instance_, stream()), "synchronize"); }

bool PluginDevice::equal(const void* first, const void* second, size_t bytes) const {
  int32_t same = 0;
  check(services_.equal(instance_, first, second, bytes, &same, stream()), "equal");
  return same != 0;
}

void* PluginDevice::handle_of(OtherStream other) const {
  if (other == OtherStream::Default) return nullptr;
  if (!second_stream_) second_stream_ = create_stream();
  return second_stream_.get();
}

void PluginDevice::occupy(OtherStream other, int fills) const {
  const size_t bytes = is_host() ? kAlignment : kScratchBytes;
  if (!scratch_) scratch_ = allocate(bytes);
  const auto fill = [&] {
    check(services_.fill(instance_, scratch_.get(), 0, bytes, handle_of(other)), "fill");
  };
  fill();  // the first may have to load its kernel
  const auto deadline = std::chrono::steady_clock::now() + kLongestQueuing;
  for (int i = 1; i < fills && std::chrono::steady_clock::now() < deadline; ++i) fill();
}

void PluginDevice::wait_for(OtherStream other) const {
  check(services_.synchronize(instance_, handle_of(other)), "synchronize");
}

DeviceHandle PluginDevice::create_event() const {
  void* event = nullptr;
  check(services_.create_event(instance_, &event), "create_event");
  return own(event, services_.destroy_event);
}

void PluginDevice::record(const DeviceHandle& event) const {
  check(services_.record_event(instance_, event.get(), stream()), "record_event");
}

void PluginDevice::record(const DeviceHandle& event, OtherStream other) const {
  check(services_.record_event(instance_, event.get(), handle_of(other)), "record_event");
}

double PluginDevice::elapsed_us(const DeviceHandle& start, const DeviceHandle& stop) const {
  double microseconds = 0;
  check(services_.elapsed_us(instance_, start.get(), stop.get(), &microseconds), "elapsed_us");
  return microseconds;
}

DeviceHandle PluginDevice::capture(const std::function<void()>& work) const {
  if (!has_graphs()) throw Refusal(ReplyStatus::Unsupported, "the device has no graphs");
  void* graph = nullptr;
  try {
    check(services_.begin_capture(instance_, stream()), "begin_capture");
    work();
    check(services_.end_capture(instance_, stream(), &graph), "end_capture");
  } catch (const Refusal& refusal) {
    // The stream may be left capturing, so the harness replaces this worker.
    throw Refusal(ReplyStatus::NotCapturable, refusal.what());
  }
  return own(graph, services_.destroy_graph);
}

void PluginDevice::launch(const DeviceHandle& graph) const {
  check(services_.launch_graph(instance_, graph.get(), stream()), "launch_graph");
}

void PluginDevice::flush_cache() const { check(services_.flush_cache(instance_, stream()), "flush_cache"); }

Params PluginDevice::read_state() const {
  Answers answers;
  const bool told =
      services_.read_state != nullptr && services_.read_state(instance_, answers.reply()) == MOECHECK_OK;
  return told ? answers.values() : Params();
}

Params PluginDevice::measure_ceilings() const {
  if (services_.measure_ceilings == nullptr) {
    throw Refusal(ReplyStatus::Unsupported, "the backend does not measure its device's ceilings");
  }
  Answers answers;
  const moecheck_status status = services_.measure_ceilings(instance_, answers.reply());
  if (!answers.values().has("message")) check(status, "measure_ceilings");
  answers.check(status, "measure_ceilings");
  return answers.values();
}

void PluginDevice::check(moecheck_status status, std::string_view service) const {
  if (status == MOECHECK_OK) return;
  throw Refusal(ReplyStatus::Error, fmt::format("device error in {}: {}", service, last_error()));
}

std::string PluginDevice::last_error() const {
  const char* text = services_.last_error(instance_);
  return text != nullptr ? text : "no reason given";
}

void PluginDevice::copy(void* to, const void* from, size_t bytes, int32_t direction) const {
  if (bytes > 0) check(services_.copy(instance_, to, from, bytes, direction, stream()), "copy");
}

DeviceHandle PluginDevice::own(void* thing, void (*destroy)(void*, void*)) const {
  return {thing, [instance = instance_, destroy](void* owned) { destroy(instance, owned); }};
}

}  // namespace moecheck
