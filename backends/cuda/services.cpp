#include "services.h"

#include "errors.h"
#include "measurements.h"

namespace cuda_backend {
namespace {

template <class Body>
moecheck_status serve(void* instance, const Body& body) {
  Gpu& gpu = *static_cast<Gpu*>(instance);
  try {
    body(gpu);
    return MOECHECK_OK;
  } catch (const std::exception& error) {
    gpu.last_error = error.what();
    return MOECHECK_ERROR;
  }
}

moecheck_status report(void* instance, cudaError_t error) {
  return serve(instance, [error](Gpu&) { check(error); });
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

moecheck_status copy(void* instance, void* to, const void* from, size_t bytes, int32_t direction,
                     void* stream) {
  return serve(instance, [&](Gpu&) {
    const cudaMemcpyKind kind =
        direction == MOECHECK_TO_DEVICE ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    check(cudaMemcpyAsync(to, from, bytes, kind, as_stream(stream)));
    check(cudaStreamSynchronize(as_stream(stream)));
  });
}

moecheck_status create_stream(void* instance, void** stream) {
  cudaStream_t created = nullptr;
  const cudaError_t error = cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking);
  *stream = created;
  return report(instance, error);
}

moecheck_status create_event(void* instance, void** event) {
  cudaEvent_t created = nullptr;
  const cudaError_t error = cudaEventCreate(&created);
  *event = created;
  return report(instance, error);
}

moecheck_status elapsed_us(void* instance, void* start, void* stop, double* microseconds) {
  return serve(instance, [&](Gpu&) {
    float milliseconds = 0;
    check(cudaEventSynchronize(as_event(stop)));
    check(cudaEventElapsedTime(&milliseconds, as_event(start), as_event(stop)));
    *microseconds = 1e3 * milliseconds;
  });
}

moecheck_status end_capture(void* instance, void* stream, void** graph) {
  return serve(instance, [&](Gpu&) {
    cudaGraph_t captured = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamEndCapture(as_stream(stream), &captured));
    const cudaError_t error = cudaGraphInstantiateWithFlags(&executable, captured, 0);
    cudaGraphDestroy(captured);
    check(error);
    *graph = executable;
  });
}

}  // namespace

const moecheck_device kServices{
    .size = sizeof(moecheck_device),
    .device_type = kDLCUDA,
    .allocate = [](void* gpu, size_t bytes, void** memory) { return report(gpu, cudaMalloc(memory, bytes)); },
    .deallocate = [](void*, void* memory) { cudaFree(memory); },
    .copy = copy,
    .synchronize = [](void* gpu,
                      void* stream) { return report(gpu, cudaStreamSynchronize(as_stream(stream))); },
    .last_error = [](void* gpu) { return static_cast<Gpu*>(gpu)->last_error.c_str(); },
    .fill =
        [](void* gpu, void* memory, uint8_t value, size_t bytes, void* stream) {
          return report(gpu, cudaMemsetAsync(memory, value, bytes, as_stream(stream)));
        },
    .create_stream = create_stream,
    .destroy_stream = [](void*, void* stream) { cudaStreamDestroy(as_stream(stream)); },
    .create_event = create_event,
    .destroy_event = [](void*, void* event) { cudaEventDestroy(as_event(event)); },
    .record_event =
        [](void* gpu, void* event, void* stream) {
          return report(gpu, cudaEventRecord(as_event(event), as_stream(stream)));
        },
    .elapsed_us = elapsed_us,
    .begin_capture =
        [](void* gpu, void* stream) {
          return report(gpu, cudaStreamBeginCapture(as_stream(stream), cudaStreamCaptureModeThreadLocal));
        },
    .end_capture = end_capture,
    .launch_graph =
        [](void* gpu, void* graph, void* stream) {
          return report(gpu, cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), as_stream(stream)));
        },
    .destroy_graph = [](void*, void* graph) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)); },
    .flush_cache =
        [](void* instance, void* stream) {
          return serve(instance, [&](Gpu& gpu) { gpu.flush_cache(as_stream(stream)); });
        },
    .read_state =
        [](void* instance, const moecheck_reply* reply) {
          return serve(instance, [&](Gpu& gpu) { put_state(gpu, reply); });
        },
    .measure_ceilings =
        [](void* instance, const moecheck_reply* reply) {
          return serve(instance, [&](Gpu& gpu) { put_ceilings(gpu, reply); });
        },
    .equal =
        [](void* instance, const void* first, const void* second, size_t bytes, int32_t* equal,
           void* stream) {
          return serve(instance, [&](Gpu& gpu) {
            *equal = gpu.equal(first, second, bytes, as_stream(stream)) ? 1 : 0;
          });
        },
};

}  // namespace cuda_backend
