// Memory, streams, events and graphs. Work is done as it is queued, unless it is being captured.
#include <hip/hip_runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "kernels/numbers.h"

namespace emulator {

struct Stream {};

struct Event {
  std::chrono::steady_clock::time_point time;
};

struct Graph {
  std::vector<std::function<void()>> nodes;
};

namespace {

struct Allocation {
  size_t bytes;
  void* pages;
  size_t mapped_bytes;
};

std::map<const std::byte*, Allocation> allocations;
std::unique_ptr<Graph> capture;
Stream* captured_stream = nullptr;
hipError_t launch_error = hipSuccess;

bool is_on_device(const void* memory, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(memory);
  const auto after = allocations.upper_bound(first);
  if (after == allocations.begin()) return false;
  const auto& [start, allocation] = *std::prev(after);
  return first + bytes <= start + allocation.bytes;
}

// For what a device does not allow during a capture.
hipError_t outside_capture() { return capture ? hipErrorStreamCaptureUnsupported : hipSuccess; }

hipError_t queue(Stream* stream, std::function<void()> work) {
  if (!capture) {
    work();
  } else if (stream == captured_stream) {
    capture->nodes.push_back(std::move(work));
  } else {
    return hipErrorStreamCaptureUnsupported;
  }
  return hipSuccess;
}

template <class T>
hipError_t create(T** handle) {
  *handle = new T;
  return hipSuccess;
}

template <class T>
hipError_t destroy(T* handle) {
  delete handle;
  return hipSuccess;
}

}  // namespace

void queue_grid(Grid grid, Stream* stream) {
  launch_error = queue(stream, [grid = std::move(grid)] { run_grid(grid); });
}

}  // namespace emulator

using namespace emulator;

hipError_t hipGetLastError() { return std::exchange(launch_error, hipSuccess); }

const char* hipGetErrorString(hipError_t error) {
  constexpr std::array kTexts{"no error", "out of memory", "invalid argument",
                              "not allowed during a capture"};
  return kTexts.at(error);
}

hipError_t hipGetDeviceCount(int* count) {
  *count = 1;
  return hipSuccess;
}

hipError_t hipSetDevice(int index) { return index == 0 ? hipSuccess : hipErrorInvalidValue; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  const size_t memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  *properties = {"HIP emulator on the CPU", "cpu", memory, 1, 1 << 16};
  return hipSetDevice(index);
}

hipError_t hipDeviceGetPCIBusId(char* /*text*/, int /*size*/, int /*index*/) { return hipErrorInvalidValue; }

hipError_t hipDriverGetVersion(int* version) {
  *version = 0;
  return hipSuccess;
}

hipError_t hipDeviceSynchronize() { return outside_capture(); }

// It holds NaN, and is followed by a page that cannot be touched.
hipError_t hipMalloc(void** memory, size_t bytes) {
  if (capture) return outside_capture();
  const int page = static_cast<int>(sysconf(_SC_PAGESIZE));
  const size_t usable = hip_backend::round_up(bytes, page);
  void* pages = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return hipErrorOutOfMemory;
  std::byte* end = static_cast<std::byte*>(pages) + usable;
  std::memset(pages, 0xFF, usable);
  mprotect(end, page, PROT_NONE);
  std::byte* start = end - hip_backend::round_up(bytes, 256);
  allocations[start] = {bytes, pages, usable + page};
  *memory = start;
  return hipSuccess;
}

hipError_t hipFree(void* memory) {
  const auto found = allocations.find(static_cast<std::byte*>(memory));
  if (found == allocations.end()) return hipErrorInvalidValue;
  munmap(found->second.pages, found->second.mapped_bytes);
  allocations.erase(found);
  return outside_capture();
}

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind kind) {
  return hipMemcpyAsync(to, from, bytes, kind, nullptr);
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  if (bytes == 0) return hipSuccess;
  if (is_on_device(to, bytes) != (kind != hipMemcpyDeviceToHost) ||
      is_on_device(from, bytes) != (kind != hipMemcpyHostToDevice))
    return hipErrorInvalidValue;
  return queue(stream, [=] { std::memcpy(to, from, bytes); });
}

hipError_t hipMemsetAsync(void* memory, int value, size_t bytes, hipStream_t stream) {
  if (!is_on_device(memory, bytes)) return hipErrorInvalidValue;
  return queue(stream, [=] { std::memset(memory, value, bytes); });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned /*flags*/) { return create(stream); }
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream); }
hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return outside_capture(); }

hipError_t hipEventCreate(hipEvent_t* event) { return create(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }
hipError_t hipEventSynchronize(hipEvent_t /*event*/) { return outside_capture(); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return queue(stream, [event] { event->time = std::chrono::steady_clock::now(); });
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count();
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  if (capture || stream == nullptr) return hipErrorStreamCaptureUnsupported;
  capture = std::make_unique<Graph>();
  captured_stream = stream;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  if (!capture || stream != captured_stream) return hipErrorInvalidValue;
  *graph = capture.release();
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, uint64_t /*flags*/) {
  *executable = new Graph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  return queue(stream, [graph] {
    for (const auto& node : graph->nodes) node();
  });
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { return destroy(graph); }
