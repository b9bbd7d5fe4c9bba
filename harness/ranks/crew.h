#pragma once

#include <functional>
#include <memory>

#include "harness/ranks/agents.h"
#include "harness/ranks/blame.h"
#include "harness/ranks/rank_seat.h"

namespace moecheck {

// One start of all the ranks of a backend. Their communicator cannot outlive a rank, so they end together.
class Crew {
 public:
  // Throws CallFailed if the ranks cannot be launched. Each one's description says whether it opened.
  Crew(const BackendLocation& location, const BackendOptions& options);
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  const std::vector<RankEnding>& opening() const { return opening_; }
  const BackendDescription& description(int64_t rank) const { return backends_.at(rank)->description(); }

  // Makes the request of every rank at once, each in a thread.
  std::vector<RankEnding> on_all_ranks(const std::function<Completion(Backend&, int64_t rank)>& request);
  bool is_connected() const;
  // For ranks that may be waiting for each other, and so would not exit when asked.
  void kill();

 private:
  std::vector<RankEnding> in_threads(const std::function<Completion(int64_t rank)>& work);
  BackendOptions options_of_rank(BackendOptions options, int64_t rank) const;

  std::unique_ptr<Agents> own_agents_;
  Agents* agents_ = nullptr;
  Descriptor store_;       // where torch.distributed's ranks find each other
  Descriptor start_line_;  // where workers wait for each other before a timed call
  SeatRow row_;
  std::vector<std::unique_ptr<RankSeat>> seats_;
  std::vector<std::optional<Backend>> backends_;
  std::vector<RankEnding> opening_;
};

}  // namespace moecheck
