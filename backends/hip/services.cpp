#include "services.h"

namespace hip_backend {
namespace {

// Turns a function of the device that may throw into a service.
template <auto kBody, class... Arguments>
moecheck_status service(void* instance, Arguments... arguments) {
  Device& device = *static_cast<Device*>(instance);
  try {
    kBody(device, arguments...);
    return MOECHECK_OK;
  } catch (const std::exception& error) {
    device.last_error = error.what();
    return MOECHECK_ERROR;
  }
}

hipEvent_t event_of(void* handle) { return static_cast<hipEvent_t>(handle); }
hipGraphExec_t graph_of(void* handle) { return static_cast<hipGraphExec_t>(handle); }

void allocate(Device& /*device*/, size_t bytes, void** memory) { check(hipMalloc(memory, bytes)); }
void synchronize(Device& /*device*/, void* stream) { check(hipStreamSynchronize(stream_of(stream))); }

void copy(Device& device, void* to, const void* from, size_t bytes, int32_t direction, void* stream) {
  check(hipMemcpyAsync(to, from, bytes,
                       direction == MOECHECK_TO_HOST ? hipMemcpyDeviceToHost : hipMemcpyHostToDevice,
                       stream_of(stream)));
  synchronize(device, stream);
}

void fill(Device& /*device*/, void* memory, uint8_t value, size_t bytes, void* stream) {
  check(hipMemsetAsync(memory, value, bytes, stream_of(stream)));
}

void create_stream(Device& /*device*/, void** handle) {
  hipStream_t stream = nullptr;
  check(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  *handle = stream;
}

void create_event(Device& /*device*/, void** handle) {
  hipEvent_t event = nullptr;
  check(hipEventCreate(&event));
  *handle = event;
}

void record_event(Device& /*device*/, void* event, void* stream) {
  check(hipEventRecord(event_of(event), stream_of(stream)));
}

void elapsed_us(Device& /*device*/, void* start, void* stop, double* microseconds) {
  *microseconds = 1e6 * seconds_between(event_of(start), event_of(stop));
}

void begin_capture(Device& /*device*/, void* stream) {
  check(hipStreamBeginCapture(stream_of(stream), hipStreamCaptureModeThreadLocal));
}

void end_capture(Device& /*device*/, void* stream, void** handle) {
  hipGraph_t recording = nullptr;
  check(hipStreamEndCapture(stream_of(stream), &recording));
  hipGraphExec_t graph = nullptr;
  const hipError_t error = hipGraphInstantiateWithFlags(&graph, recording, 0);
  static_cast<void>(hipGraphDestroy(recording));
  check(error);
  *handle = graph;
}

void launch_graph(Device& /*device*/, void* graph, void* stream) {
  check(hipGraphLaunch(graph_of(graph), stream_of(stream)));
}

void flush_cache(Device& device, void* stream) { device.flush_cache(stream_of(stream)); }
void read_state(Device& device, const moecheck_reply* reply) { sensors::put_state(device.state(), reply); }

}  // namespace

double seconds_between(hipEvent_t start, hipEvent_t stop) {
  float milliseconds = 0;
  check(hipEventSynchronize(stop));
  check(hipEventElapsedTime(&milliseconds, start, stop));
  return 1e-3 * milliseconds;
}

const moecheck_device kServices{
    .size = sizeof(moecheck_device),
    .device_type = kHasMatrixCores ? kDLROCM : kDLCUDA,
    .allocate = service<allocate>,
    .deallocate = [](void*, void* memory) { static_cast<void>(hipFree(memory)); },
    .copy = service<copy>,
    .synchronize = service<synchronize>,
    .last_error = [](void* instance) { return static_cast<Device*>(instance)->last_error.c_str(); },
    .fill = service<fill>,
    .create_stream = service<create_stream>,
    .destroy_stream = [](void*, void* stream) { static_cast<void>(hipStreamDestroy(stream_of(stream))); },
    .create_event = service<create_event>,
    .destroy_event = [](void*, void* event) { static_cast<void>(hipEventDestroy(event_of(event))); },
    .record_event = service<record_event>,
    .elapsed_us = service<elapsed_us>,
    .begin_capture = service<begin_capture>,
    .end_capture = service<end_capture>,
    .launch_graph = service<launch_graph>,
    .destroy_graph = [](void*, void* graph) { static_cast<void>(hipGraphExecDestroy(graph_of(graph))); },
    .flush_cache = service<flush_cache>,
    .read_state = service<read_state>,
    .measure_ceilings = service<put_ceilings>,
};

}  // namespace hip_backend
