#include "harness/runs/background.h"

#include <unistd.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr int kFewThreads = 4;
// A task on all threads leaves cores idle in its serial parts, and many would crowd out the backend's calls.
constexpr std::ptrdiff_t kTasksOfAllAtOnce = 2;
constexpr int kNiceness = 10;
constexpr size_t kMostGarbage = 8;
constexpr double kMostGarbageBytes = 64e6;

}  // namespace

Background::Background(size_t tasks_at_once)
    : threads_(thread_count()),
      free_turns_(static_cast<std::ptrdiff_t>(tasks_at_once)),
      turns_of_few_(threads_ / kFewThreads + 2),
      turns_of_all_(kTasksOfAllAtOnce) {}

void Background::discard(std::shared_ptr<void> garbage, double bytes) {
  garbage_.push_back(std::move(garbage));
  garbage_bytes_ += bytes;
  if (garbage_.size() < kMostGarbage && garbage_bytes_ < kMostGarbageBytes) return;
  garbage_bytes_ = 0;
  while (!discards_.empty() && is_ready(discards_.front())) discards_.pop_front();
  discards_.push_back(
      std::async(std::launch::async, [last = std::exchange(garbage_, {})]() mutable { last.clear(); }));
}

void Background::await_discarded() {
  garbage_.clear();
  garbage_bytes_ = 0;
  discards_.clear();
}

Background::Turn::Turn(Background& background, Width width) : background_(background) {
  if (width == Width::One) return;
  threads_ = width == Width::Few ? std::min(kFewThreads, background.threads_) : background.threads_;
  line_ = width == Width::Few ? &background.turns_of_few_ : &background.turns_of_all_;
  ticket_ = line_->tickets++;
}

void Background::Turn::await() {
  set_thread_count(threads_);
  std::ignore = nice(kNiceness);  // on Linux, of this thread and of those that it starts
  if (line_ != nullptr) {
    std::unique_lock lock(line_->mutex);
    line_->moved.wait(lock, [&] { return ticket_ < line_->admitted; });
  }
  background_.free_turns_.acquire();
  has_core_ = true;
}

Background::Turn::~Turn() {
  if (has_core_) background_.free_turns_.release();
  if (line_ == nullptr) return;
  const std::scoped_lock lock(line_->mutex);
  ++line_->admitted;
  line_->moved.notify_all();
}

}  // namespace moecheck
