#include "harness/backend/worker/start_line.h"

#include <fcntl.h>

#include <atomic>
#include <cstdlib>
#include <string>
#include <thread>

namespace moecheck {

StartLine::StartLine() {
  const char* path = std::getenv("MOECHECK_START_LINE");
  const char* ranks = std::getenv("MOECHECK_RANKS");
  const char* rank = std::getenv("RANK");
  if (path == nullptr || ranks == nullptr || rank == nullptr) return;
  const Descriptor file(open(path, O_RDWR | O_CLOEXEC));
  if (!file) throw_errno(path);
  counts_ = {reinterpret_cast<int64_t*>(mapping_.emplace(file, Mapping::Access::Shared).at(0)),
             std::stoul(ranks)};
  rank_ = std::stoul(rank);
}

void StartLine::wait() const {
  if (counts_.empty()) return;
  const int64_t arrivals = ++std::atomic_ref(counts_[rank_]);
  for (int64_t& count : counts_) {
    while (std::atomic_ref(count).load() < arrivals) std::this_thread::yield();
  }
}

}  // namespace moecheck
