// The open device, and what the backend keeps on it between calls.
#pragma once

#include <map>
#include <span>

#include "../plumbing/device.h"
#include "activation_table.h"
#include "call.h"

namespace cuda_backend {

using plumbing::allocate_device_memory;
using plumbing::DeviceMemory;

class Gpu : public plumbing::BasicDevice<cudaDeviceProp> {
 public:
  // Throws Unsupported when the machine has no such device, or too old a one.
  explicit Gpu(int index);

  void describe(const moecheck_reply* reply) const;
  void put_ceilings(const moecheck_reply* reply) const;
  bool is_hopper() const { return properties().major == 9; }
  Stream stream(cudaStream_t handle) const { return {handle, properties().multiProcessorCount}; }

  // The first call for an activation uploads its tables, so it may not be captured in a graph.
  // The limit is that of the separate shared expert if `shared`.
  Activation activation(const Call& call, Dtype dtype, bool shared = false);

  // Reads much more than the L2 cache holds, which leaves nothing there to be written back later.
  void flush_cache(cudaStream_t handle);
  // Waits for the stream.
  bool equal(const void* first, const void* second, size_t bytes, cudaStream_t handle);

  static void deallocate_pinned(void* memory) { cudaFreeHost(memory); }
  static void allocate_pinned(Gpu& /*gpu*/, size_t bytes, void** memory);
  bool transfer(std::span<const moecheck_span> spans, cudaStream_t handle);

 private:
  int32_t* cleared_flag();

  struct Tables {
    DeviceMemory gate;
    DeviceMemory up;
  };

  std::map<ActivationFormula, Tables> tables_;
  DeviceMemory flush_memory_;
  std::shared_ptr<int32_t> differs_;  // pinned, so that a kernel sets it and the host reads it
};

}  // namespace cuda_backend
