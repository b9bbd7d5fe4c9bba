#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <semaphore>
#include <vector>

namespace moecheck {

// Runs tasks on other threads, which yield to the one that drives the device. It must outlive them.
class Background {
 public:
  explicit Background(size_t tasks_at_once);

  // How many threads a task may use.
  enum class Width : uint8_t {
    One,
    Few,  // for large weights: Linux lets one thread at a time write a file, so several are made at once
    All,
  };

  // The task starts once `earlier` has returned and a core is free.
  template <typename Work>
  auto run(Width width, Work work, std::function<void()> earlier = {})
      -> std::shared_future<decltype(work())> {
    return std::async(std::launch::async,
                      [this, width, work = std::move(work), earlier = std::move(earlier)] {
                        if (earlier) earlier();
                        const Turn turn(*this, width);
                        return work();
                      });
  }

  // Frees it on another thread: giving back a gigabyte takes as long as a hundred calls. Small things wait
  // for more.
  void discard(std::shared_ptr<void> garbage, double bytes);
  void await_discarded();

 private:
  // Held by a task while it computes.
  class Turn {
   public:
    Turn(Background& background, Width width);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Background& background_;
    std::counting_semaphore<>* wide_turns_ = nullptr;  // null for one thread
  };

  int threads_;
  std::counting_semaphore<> free_turns_;
  std::counting_semaphore<> turns_of_few_;
  std::counting_semaphore<> turns_of_all_;
  std::vector<std::shared_ptr<void>> garbage_;
  double garbage_bytes_ = 0;
  std::deque<std::future<void>> discards_;
};

template <typename Future>
bool is_ready(const Future& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace moecheck
