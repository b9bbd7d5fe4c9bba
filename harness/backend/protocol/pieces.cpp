#include "harness/backend/protocol/pieces.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>

#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr int64_t kPieceBytes = int64_t{128} << 10;
// Waking a thread takes about as long as copying these.
constexpr int64_t kBytesOfAHelper = int64_t{256} << 10;
constexpr int kMostHelpers = 7;
// Copies come in bursts, so one helper for so many cores stays awake between them.
constexpr int kCoresOfALingerer = 5;
constexpr std::chrono::milliseconds kLongestLingering{2};

struct PieceJob {
  const std::function<void(int64_t, int64_t)>& work;
  int64_t bytes;
  std::atomic<int64_t> next = 0;

  void take_pieces() {
    for (int64_t at = next.fetch_add(kPieceBytes); at < bytes; at = next.fetch_add(kPieceBytes))
      work(at, std::min(kPieceBytes, bytes - at));
  }
};

// Not OpenMP's threads: all of those spin between jobs, on cores that verdicts need, and a job waits for all
// to wake up.
class Helpers {
 public:
  // Offers a job to the helpers for as long as it lives, unless they have another.
  class Offer {
   public:
    Offer(Helpers& helpers, PieceJob& job, int wanted)
        : helpers_(helpers), only_offer_(helpers.offering_, std::try_to_lock) {
      if (!only_offer_) return;
      helpers.job_ = &job;
      helpers.wake(wanted);
    }
    ~Offer() {
      if (!only_offer_) return;
      helpers_.job_ = nullptr;
      while (helpers_.at_work_ > 0) std::this_thread::yield();
    }
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;

   private:
    Helpers& helpers_;
    std::unique_lock<std::mutex> only_offer_;
  };

 private:
  void wake(int wanted) {
    try {
      for (; started_ < wanted; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      started_ = kMostHelpers;  // the caller does what they would have
    }
    ++offers_;
    // A helper that misses this only leaves its pieces to the others.
    for (int awake = lingering_; awake < wanted; ++awake) has_offer_.notify_one();
  }

  [[noreturn]] void serve() {
    while (true) {
      const uint64_t seen = offers_;
      ++at_work_;
      if (PieceJob* job = job_) job->take_pieces();
      --at_work_;
      linger(seen);
      if (offers_ != seen) continue;
      std::unique_lock lock(sleeping_);
      has_offer_.wait(lock, [&] { return offers_ != seen; });
    }
  }

  void linger(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kLongestLingering;
    if (++lingering_ <= most_lingering_) {
      while (offers_ == seen && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    }
    --lingering_;
  }

  const int most_lingering_ = thread_count() / kCoresOfALingerer;
  std::mutex offering_;
  int started_ = 0;
  std::atomic<PieceJob*> job_ = nullptr;  // a helper reads it only while it counts in `at_work_`
  std::atomic<int> at_work_ = 0;
  std::atomic<int> lingering_ = 0;
  std::atomic<uint64_t> offers_ = 0;
  std::mutex sleeping_;
  std::condition_variable has_offer_;
};

}  // namespace

void in_pieces(int64_t bytes, const std::function<void(int64_t, int64_t)>& work,
               const std::function<void()>& meanwhile) {
  PieceJob job{work, bytes};
  std::optional<Helpers::Offer> offer;
  if (bytes >= kBytesOfAHelper) {
    static auto* const helpers = new Helpers;  // never destroyed, since its threads never end
    const int64_t wanted = std::min<int64_t>({bytes / kBytesOfAHelper, kMostHelpers, thread_count() - 1});
    offer.emplace(*helpers, job, static_cast<int>(wanted));
  }
  if (meanwhile) meanwhile();
  job.take_pieces();
}

bool same_bytes(const std::byte* first, const std::byte* second, int64_t bytes) {
  std::atomic<bool> same = true;
  in_pieces(bytes, [&](int64_t at, int64_t count) {
    if (std::memcmp(first + at, second + at, count) != 0) same = false;
  });
  return same;
}

}  // namespace moecheck
