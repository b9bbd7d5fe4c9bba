#include "harness/ranks/lockstep.h"

#include <algorithm>

namespace moecheck {
namespace {

constexpr std::chrono::seconds kGraceAfterFailure{2};

}  // namespace

void Lockstep::reset() {
  arrived_ = 0;
  left_ = false;
  first_failure_.reset();
}

std::optional<double> Lockstep::largest(double value) {
  std::unique_lock lock(mutex_);
  if (left_) return std::nullopt;
  gathered_ = arrived_ == 0 ? value : std::max(gathered_, value);
  const int64_t round = round_;
  if (++arrived_ == ranks_) {
    result_ = gathered_;
    arrived_ = 0;
    ++round_;
    changed_.notify_all();
  }
  changed_.wait(lock, [&] { return round_ != round || left_; });
  return round_ != round ? std::optional(result_) : std::nullopt;
}

void Lockstep::leave(bool failed) {
  const std::scoped_lock lock(mutex_);
  left_ = true;
  if (failed && !first_failure_) first_failure_ = std::chrono::steady_clock::now();
  changed_.notify_all();
}

bool Lockstep::is_hopeless() const {
  const std::scoped_lock lock(mutex_);
  return first_failure_ && std::chrono::steady_clock::now() - *first_failure_ > kGraceAfterFailure;
}

}  // namespace moecheck
