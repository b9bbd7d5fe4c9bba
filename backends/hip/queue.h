// An op is written once, as the kernels that it queues and the workspace that it takes. A rehearsal of it
// launches nothing: it finds out whether the case is supported, and how much workspace it needs.
#pragma once

#include "tactic.h"

namespace hip_backend {

class Queue {
 public:
  enum class Mode : uint8_t { Rehearse, Run };

  Queue(Device& device, const Call& call, Mode mode)
      : device_(device), call_(call), tactic_(read_tactic(device, call)), runs_(mode == Mode::Run) {}

  Device& device() const { return device_; }
  const Call& call() const { return call_; }
  const Tactic& tactic() const { return tactic_; }
  size_t workspace_taken() const { return taken_; }

  // Null in a rehearsal.
  template <class T>
  T* take(int64_t count) {
    const size_t offset = taken_;
    taken_ += round_up(count * sizeof(T), kAlignment);
    if (!runs_) return nullptr;
    if (taken_ > call_.abi().workspace_size) throw std::invalid_argument("the workspace is too small");
    return reinterpret_cast<T*>(static_cast<std::byte*>(call_.abi().workspace) + offset);
  }

  template <class T>
  T* take_zeroed(int64_t count) {
    T* memory = take<T>(count);
    clear(memory, count * sizeof(T));
    return memory;
  }

  template <class T>
  T* output_or_take(const std::string& name, int64_t count) {
    return call_.wants(name) ? call_.output<T>(name) : take<T>(count);
  }

  template <class Kernel>
  void add(const Kernel& kernel) const {
    if (runs_) launch(kernel, call_.stream());
  }

  void clear(void* memory, size_t bytes) const {
    if (runs_ && bytes > 0) check(hipMemsetAsync(memory, 0, bytes, call_.stream()));
  }

  void copy(void* to, const void* from, size_t bytes) const {
    if (runs_ && bytes > 0) check(hipMemcpyAsync(to, from, bytes, hipMemcpyDeviceToDevice, call_.stream()));
  }

  void mark(const char* stage) const {
    if (runs_) call_.mark(stage);
  }

 private:
  static constexpr int kAlignment = 256;

  Device& device_;
  const Call& call_;
  Tactic tactic_;
  bool runs_;
  size_t taken_ = 0;
};

}  // namespace hip_backend
