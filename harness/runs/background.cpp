#include "harness/runs/background.h"

#include <unistd.h>

#include <tuple>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

// One leaves cores idle in its serial parts, and many would crowd out the backend's calls.
constexpr std::ptrdiff_t kWideTasksAtOnce = 3;
constexpr int kNiceness = 10;

}  // namespace

Background::Background(size_t tasks_at_once)
    : free_turns_(static_cast<std::ptrdiff_t>(tasks_at_once)), free_wide_turns_(kWideTasksAtOnce) {}

void Background::discard(std::shared_ptr<void> garbage) {
  while (!discards_.empty() && is_ready(discards_.front())) discards_.pop_front();
  discards_.push_back(
      std::async(std::launch::async, [last = std::move(garbage)]() mutable { last.reset(); }));
}

Background::Turn::Turn(Background& background, int threads) : background_(background), is_wide_(threads > 1) {
  set_thread_count(threads);
  std::ignore = nice(kNiceness);  // on Linux, of this thread and of those that it starts
  if (is_wide_) background_.free_wide_turns_.acquire();
  background_.free_turns_.acquire();
}

Background::Turn::~Turn() {
  background_.free_turns_.release();
  if (is_wide_) background_.free_wide_turns_.release();
}

}  // namespace moecheck
