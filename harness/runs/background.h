#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <semaphore>

namespace moecheck {

// Runs tasks on other threads, which yield to the one that drives the device. It must outlive them.
class Background {
 public:
  explicit Background(size_t tasks_at_once);

  // The task starts once `earlier` has returned and a core is free. It may use so many threads.
  template <typename Work>
  auto run(int threads, Work work, std::function<void()> earlier = {})
      -> std::shared_future<decltype(work())> {
    return std::async(std::launch::async,
                      [this, threads, work = std::move(work), earlier = std::move(earlier)] {
                        if (earlier) earlier();
                        const Turn turn(*this, threads);
                        return work();
                      });
  }

  // Frees it on another thread: giving back a gigabyte takes as long as a hundred calls.
  void discard(std::shared_ptr<void> garbage);
  void await_discarded() { discards_.clear(); }

 private:
  // Held by a task while it computes.
  class Turn {
   public:
    Turn(Background& background, int threads);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Background& background_;
    bool is_wide_;
  };

  std::counting_semaphore<> free_turns_;
  std::counting_semaphore<> free_wide_turns_;  // for tasks of several threads
  std::deque<std::future<void>> discards_;
};

template <typename Future>
bool is_ready(const Future& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace moecheck
