#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

namespace moecheck {

// Keeps the threads that drive the ranks at the same step of one request.
class Lockstep {
 public:
  explicit Lockstep(int64_t ranks) : ranks_(ranks) {}

  // While no thread is in a request.
  void reset();
  // The largest of all the threads' values. Nothing if one has left, and so will bring none.
  std::optional<double> largest(double value);
  void leave(bool failed);
  // Whether the others have had their time to finish, or to fail by themselves, since the first failure.
  bool is_hopeless() const;

 private:
  int64_t ranks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  int64_t round_ = 0;
  int64_t arrived_ = 0;
  double gathered_ = 0;
  double result_ = 0;  // of the round before
  bool left_ = false;
  std::optional<std::chrono::steady_clock::time_point> first_failure_;
};

}  // namespace moecheck
