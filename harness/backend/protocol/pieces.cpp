#include "harness/backend/protocol/pieces.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr int64_t kPieceBytes = int64_t{256} << 10;
constexpr int64_t kMostHelpers = 7;

struct PieceJob {
  const std::function<void(int64_t, int64_t)>& work;
  int64_t bytes;
  std::atomic<int64_t> next = 0;
  std::atomic<int> helpers_at_work = 0;

  void take_pieces() {
    for (int64_t at = next.fetch_add(kPieceBytes); at < bytes; at = next.fetch_add(kPieceBytes))
      work(at, std::min(kPieceBytes, bytes - at));
  }
};

// Not OpenMP's threads: those spin between jobs, on cores that verdicts need, and a job waits for all to wake
// up.
class Helpers {
 public:
  void help_with(PieceJob& job, int64_t wanted) {
    {
      const std::scoped_lock lock(mutex_);
      start(wanted);
      job_ = &job;
      places_ = wanted;
    }
    for (int64_t i = 0; i < wanted; ++i) has_place_.notify_one();
    job.take_pieces();
    {
      const std::scoped_lock lock(mutex_);
      if (job_ == &job) places_ = 0;
    }
    while (job.helpers_at_work > 0) std::this_thread::yield();
  }

 private:
  void start(int64_t wanted) {
    try {
      for (; started_ < wanted; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      started_ = kMostHelpers;  // the caller does what they would have
    }
  }

  [[noreturn]] void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      has_place_.wait(lock, [&] { return places_ > 0; });
      --places_;
      PieceJob& job = *job_;
      ++job.helpers_at_work;
      lock.unlock();
      job.take_pieces();
      --job.helpers_at_work;
    }
  }

  std::mutex mutex_;
  std::condition_variable has_place_;
  PieceJob* job_ = nullptr;  // valid while it has places
  int64_t places_ = 0;
  int64_t started_ = 0;
};

}  // namespace

void in_pieces(int64_t bytes, const std::function<void(int64_t, int64_t)>& work) {
  PieceJob job{work, bytes};
  if (bytes < 2 * kPieceBytes) return job.take_pieces();
  static auto* const helpers = new Helpers;  // never destroyed, since its threads never end
  helpers->help_with(job, std::min({bytes / kPieceBytes - 1, kMostHelpers, int64_t{thread_count()} - 1}));
}

bool same_bytes(const std::byte* first, const std::byte* second, int64_t bytes) {
  std::atomic<bool> same = true;
  in_pieces(bytes, [&](int64_t at, int64_t count) {
    if (std::memcmp(first + at, second + at, count) != 0) same = false;
  });
  return same;
}

}  // namespace moecheck
