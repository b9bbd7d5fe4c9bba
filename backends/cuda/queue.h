#pragma once

#include <span>

#include "gpu.h"
#include "kernels/grouped_gemm.h"

namespace cuda_backend {

// Hands out one call's workspace and launches its kernels. accept() and workspace_size() walk the same code
// as run(), with a queue that only counts, so the three cannot disagree.
class Queue {
 public:
  Queue(Gpu& gpu, const Call& call) : gpu_(gpu), call_(call) {}
  Queue(Gpu& gpu, const Call& call, std::span<std::byte> workspace)
      : gpu_(gpu), call_(call), workspace_(workspace), stream_(gpu.stream(call.stream())), live_(true) {}

  Gpu& gpu() const { return gpu_; }
  const Call& call() const { return call_; }
  size_t workspace_used() const { return used_; }

  // Never null.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  // The output of that name if the call wants it, else workspace.
  template <class T>
  T* output_or_scratch(const std::string& name, int64_t count) {
    return call_.wants(name) && live_ ? call_.output<T>(name) : allocate<T>(count);
  }

  // The first kernel waits for all earlier work on the stream. Each later one may overlap its predecessor.
  template <class Args>
  void add(const Args& args) {
    if (!live_) return;
    launch(args, stream_);
    stream_.overlap = gpu_.is_hopper();
    unmarked_work_ = true;
  }

  // Ends a stage, if it had any kernel. While stages are timed, they do not overlap.
  void mark(const char* stage) {
    if (!unmarked_work_ || !call_.wants_marks()) return;
    call_.mark(stage);
    stream_.overlap = unmarked_work_ = false;
  }

 private:
  void* allocate_bytes(size_t bytes) {
    const size_t offset = used_;
    used_ += round_up<size_t>(bytes, 256);
    if (!live_) return &stand_in_;
    if (used_ > workspace_.size()) throw std::invalid_argument("the workspace is smaller than was asked for");
    return workspace_.data() + offset;
  }

  Gpu& gpu_;
  const Call& call_;
  std::span<std::byte> workspace_;
  Stream stream_;
  size_t used_ = 0;
  bool live_ = false;
  bool unmarked_work_ = false;
  std::max_align_t stand_in_{};
};

}  // namespace cuda_backend
