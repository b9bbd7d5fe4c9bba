// As much of HIP as the backend uses, on one CPU thread. It is for tests only.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#define HIP_EMULATOR

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): the names are HIP's
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __syncthreads() ::emulator::wait_at(__FILE__, __LINE__)
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...) \
  ::emulator::queue_grid({(grid).x, (block).x, shared_bytes, [=] { kernel(__VA_ARGS__); }}, stream)

struct dim3 {
  explicit constexpr dim3(unsigned width = 0) : x(width) {}
  unsigned x;
};
inline dim3 threadIdx;
inline dim3 blockIdx;

enum hipError_t { hipSuccess, hipErrorOutOfMemory, hipErrorInvalidValue, hipErrorStreamCaptureUnsupported };
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDeviceToDevice };
enum hipStreamCaptureMode { hipStreamCaptureModeThreadLocal };
inline constexpr unsigned hipStreamNonBlocking = 1;

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  size_t totalGlobalMem;
  int multiProcessorCount;
  int l2CacheSize;
};

namespace emulator {

struct Stream;
struct Event;
struct Graph;

struct Grid {
  unsigned blocks;
  unsigned threads;
  size_t shared_bytes;
  std::function<void()> kernel;
};

void queue_grid(Grid grid, Stream* stream);
void run_grid(const Grid& grid);
void wait_at(const char* file, int line);

}  // namespace emulator

using hipStream_t = emulator::Stream*;
using hipEvent_t = emulator::Event*;
using hipGraph_t = emulator::Graph*;
using hipGraphExec_t = emulator::Graph*;

inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, std::max(*address, value));
}

hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);
hipError_t hipGetDeviceCount(int* count);
hipError_t hipSetDevice(int index);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index);
hipError_t hipDeviceGetPCIBusId(char* text, int size, int index);
hipError_t hipDriverGetVersion(int* version);
hipError_t hipDeviceSynchronize();

hipError_t hipMalloc(void** memory, size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind kind);
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream);
hipError_t hipMemsetAsync(void* memory, int value, size_t bytes, hipStream_t stream);

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);

hipError_t hipEventCreate(hipEvent_t* event);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventSynchronize(hipEvent_t event);
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop);

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, uint64_t flags);
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
hipError_t hipGraphExecDestroy(hipGraphExec_t graph);
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
