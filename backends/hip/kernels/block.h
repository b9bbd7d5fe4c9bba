// How kernels are launched, and how a block's threads work together.
//
// A kernel is a struct of arguments with `kThreads`, and a function run_job(arguments, job) that all the
// threads of a block enter. They meet only in shared memory, at barriers that all of them reach. So nothing
// but the matrix instruction depends on the size of a wave.
#pragma once

#include "kernels/types.h"

#define DEVICE __device__ __forceinline__

namespace hip_backend {

extern __shared__ Words<4> block_memory[];  // NOLINT(bugprone-dynamic-static-initializers)

template <class T>
DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(block_memory);
}

DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) run_jobs(const Kernel kernel, const int64_t first_job) {
  run_job(kernel, first_job + blockIdx.x);
}

// A block for each job. In a loop over jobs, the compiler would keep all arguments in registers, and spill
// them.
template <class Kernel>
void launch_jobs(const Kernel& kernel, int64_t jobs, size_t shared_bytes, hipStream_t stream) {
  for (int64_t first = 0; first < jobs; first += kMostBlocks) {
    const auto blocks = static_cast<unsigned>(smaller(jobs - first, kMostBlocks));
    hipLaunchKernelGGL(run_jobs<Kernel>, dim3(blocks), dim3(Kernel::kThreads), shared_bytes, stream, kernel,
                       first);
    check(hipGetLastError());
  }
}

// For a kernel whose threads work alone, as run_item(arguments, item).
template <class Kernel>
struct ForEachItem {
  static constexpr int kThreads = 256;
  Kernel kernel;
  int64_t items;
};

template <class Kernel>
DEVICE void run_job(const ForEachItem<Kernel>& each, int64_t job) {
  const int64_t item = job * ForEachItem<Kernel>::kThreads + thread_index();
  if (item < each.items) run_item(each.kernel, item);
}

template <class Kernel>
void launch_items(const Kernel& kernel, int64_t items, hipStream_t stream) {
  launch_jobs(ForEachItem<Kernel>{kernel, items}, ceil_div(items, ForEachItem<Kernel>::kThreads), 0, stream);
}

// Gives each of kGroup neighbouring threads what their values merge to, always in the same order. It takes
// one T for each thread, from the start of shared memory.
template <int kGroup, int kStride = 1, class T, class Merge>
DEVICE T reduce(T value, Merge merge) {
  if constexpr (kStride == kGroup) {
    return value;
  } else {
    constexpr int kSpan = smaller(kGroup, 8 * kStride);
    T* values = shared_memory<T>();
    values[thread_index()] = value;
    __syncthreads();
    const int first = thread_index() / kSpan * kSpan;
    value = values[first];
    for (int i = kStride; i < kSpan; i += kStride) value = merge(value, values[first + i]);
    __syncthreads();
    return reduce<kGroup, kSpan>(value, merge);
  }
}

struct Add {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct KeepLarger {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return larger(a, b);
  }
};

}  // namespace hip_backend
