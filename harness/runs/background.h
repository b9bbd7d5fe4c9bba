#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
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

  // The task starts once `earlier` has returned and a core is free. Those of several threads start in the
  // order of these calls, which is the order in which they are needed.
  template <typename Work>
  auto run(Width width, Work work, std::function<void()> earlier = {})
      -> std::shared_future<decltype(work())> {
    return std::async(std::launch::async, [booked = std::make_unique<Turn>(*this, width),
                                           work = std::move(work), earlier = std::move(earlier)]() mutable {
      const std::unique_ptr<Turn> turn = std::move(booked);
      if (earlier) earlier();
      turn->await();
      return work();
    });
  }

  // Frees it on another thread: giving back a gigabyte takes as long as a hundred calls. Small things wait
  // for more.
  void discard(std::shared_ptr<void> garbage, double bytes);
  void await_discarded();

 private:
  // Lets so many tasks run at once, by their tickets.
  struct Line {
    explicit Line(int64_t at_once) : admitted(at_once) {}

    std::mutex mutex;
    std::condition_variable moved;
    int64_t tickets = 0;
    int64_t admitted;  // the tickets below it
  };

  // Booked when a task is given, and held while it computes.
  class Turn {
   public:
    Turn(Background& background, Width width);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    void await();

   private:
    Background& background_;
    int threads_ = 1;
    Line* line_ = nullptr;  // null for one thread
    int64_t ticket_ = 0;
    bool has_core_ = false;
  };

  int threads_;
  std::counting_semaphore<> free_turns_;
  Line turns_of_few_;
  Line turns_of_all_;
  std::vector<std::shared_ptr<void>> garbage_;
  double garbage_bytes_ = 0;
  std::deque<std::future<void>> discards_;
};

template <typename Future>
bool is_ready(const Future& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace moecheck
