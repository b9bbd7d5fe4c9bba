// The ABI's device services.
#pragma once

#include "ceilings.h"
#include "gpu_state.h"

namespace plumbing {

// `Device` is a BasicDevice with flush_cache() and put_ceilings(), and perhaps equal(), or transfer() with
// its pinned memory.
template <class Device>
class Services {
 public:
  static constexpr moecheck_device table(DLDeviceType type) {
    moecheck_device services{
        .size = sizeof(moecheck_device),
        .device_type = type,
        .allocate = serve<allocate>,
        .deallocate = [](void*, void* memory) { static_cast<void>(GPU(Free)(memory)); },
        .copy = serve<copy>,
        .synchronize = serve<synchronize>,
        .last_error = [](void* device) { return static_cast<Device*>(device)->last_error.c_str(); },
        .fill = serve<fill>,
        .create_stream = serve<create_stream>,
        .destroy_stream = [](void*,
                             void* stream) { static_cast<void>(GPU(StreamDestroy)(stream_of(stream))); },
        .create_event = serve<create_event>,
        .destroy_event = [](void*, void* event) { static_cast<void>(GPU(EventDestroy)(event_of(event))); },
        .record_event = serve<record_event>,
        .elapsed_us = serve<elapsed_us>,
        .begin_capture = serve<begin_capture>,
        .end_capture = serve<end_capture>,
        .launch_graph = serve<launch_graph>,
        .destroy_graph = [](void*,
                            void* graph) { static_cast<void>(GPU(GraphExecDestroy)(graph_of(graph))); },
        .flush_cache = serve<flush_cache>,
        .read_state = serve<read_state>,
        .measure_ceilings = serve<&Device::put_ceilings>,
    };
    if constexpr (requires { &Device::equal; }) services.equal = serve<equal>;
    if constexpr (requires { &Device::transfer; }) {
      services.allocate_pinned = serve<&Device::allocate_pinned>;
      services.deallocate_pinned = [](void*, void* memory) { Device::deallocate_pinned(memory); };
      services.transfer = serve<transfer>;
    }
    return services;
  }

 private:
  using Stream = GPU(Stream_t);
  using Event = GPU(Event_t);
  using Graph = GPU(GraphExec_t);

  // Turns a function of the device that may throw into a service.
  template <auto kBody, class... Arguments>
  static moecheck_status serve(void* instance, Arguments... arguments) {
    Device& device = *static_cast<Device*>(instance);
    try {
      std::invoke(kBody, device, arguments...);
      return MOECHECK_OK;
    } catch (const std::exception& error) {
      device.last_error = error.what();
      return MOECHECK_ERROR;
    }
  }

  static Stream stream_of(void* handle) { return static_cast<Stream>(handle); }
  static Event event_of(void* handle) { return static_cast<Event>(handle); }
  static Graph graph_of(void* handle) { return static_cast<Graph>(handle); }

  static void allocate(Device& /*device*/, size_t bytes, void** memory) { check(GPU(Malloc)(memory, bytes)); }
  static void synchronize(Device& /*device*/, void* stream) {
    check(GPU(StreamSynchronize)(stream_of(stream)));
  }

  static void copy(Device& device, void* to, const void* from, size_t bytes, int32_t direction,
                   void* stream) {
    const auto kind = direction == MOECHECK_TO_HOST ? GPU(MemcpyDeviceToHost) : GPU(MemcpyHostToDevice);
    check(GPU(MemcpyAsync)(to, from, bytes, kind, stream_of(stream)));
    synchronize(device, stream);
  }

  static void fill(Device& /*device*/, void* memory, uint8_t value, size_t bytes, void* stream) {
    check(GPU(MemsetAsync)(memory, value, bytes, stream_of(stream)));
  }

  static void create_stream(Device& /*device*/, void** handle) {
    Stream stream = nullptr;
    check(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)));
    *handle = stream;
  }

  static void create_event(Device& /*device*/, void** handle) {
    Event event = nullptr;
    check(GPU(EventCreate)(&event));
    *handle = event;
  }

  static void record_event(Device& /*device*/, void* event, void* stream) {
    check(GPU(EventRecord)(event_of(event), stream_of(stream)));
  }

  static void elapsed_us(Device& /*device*/, void* start, void* stop, double* microseconds) {
    *microseconds = 1e6 * seconds_between(event_of(start), event_of(stop));
  }

  static void begin_capture(Device& /*device*/, void* stream) {
    check(GPU(StreamBeginCapture)(stream_of(stream), GPU(StreamCaptureModeThreadLocal)));
  }

  static void end_capture(Device& /*device*/, void* stream, void** handle) {
    GPU(Graph_t) recording = nullptr;
    check(GPU(StreamEndCapture)(stream_of(stream), &recording));
    Graph graph = nullptr;
    const auto error = GPU(GraphInstantiateWithFlags)(&graph, recording, 0);
    static_cast<void>(GPU(GraphDestroy)(recording));
    check(error);
    *handle = graph;
  }

  static void launch_graph(Device& /*device*/, void* graph, void* stream) {
    check(GPU(GraphLaunch)(graph_of(graph), stream_of(stream)));
  }

  static void flush_cache(Device& device, void* stream) { device.flush_cache(stream_of(stream)); }
  static void read_state(Device& device, const moecheck_reply* reply) { put_state(device.state(), reply); }

  static void equal(Device& device, const void* first, const void* second, size_t bytes, int32_t* same,
                    void* stream) {
    *same = device.equal(first, second, bytes, stream_of(stream)) ? 1 : 0;
  }

  static void transfer(Device& device, const moecheck_span* spans, size_t count, int32_t* as_expected,
                       void* stream) {
    *as_expected = device.transfer({spans, count}, stream_of(stream)) ? 1 : 0;
  }
};

}  // namespace plumbing
