#pragma once

#include <functional>
#include <memory>

#include "harness/backend/worker_client.h"
#include "harness/ranks/agent_link.h"
#include "harness/ranks/agents.h"
#include "harness/ranks/failure_origin.h"

namespace moecheck {

// One start of all the ranks of a backend. Their communicator cannot outlive a rank, so they end together.
class RankSet {
 public:
  // Throws CallFailed if the ranks cannot be launched. Each one's description says whether it opened.
  RankSet(const BackendLocation& location, const BackendOptions& options);
  ~RankSet();
  RankSet(const RankSet&) = delete;
  RankSet& operator=(const RankSet&) = delete;

  const std::vector<RankEnding>& opening() const { return opening_; }
  const BackendDescription& description(int64_t rank) const { return backends_.at(rank)->description(); }

  // Makes the request of every rank at once, each in a thread.
  std::vector<RankEnding> on_all_ranks(const std::function<Completion(Backend&, int64_t rank)>& request);
  bool is_connected() const;
  // Kills ranks that may be waiting for each other, and so would not exit when asked.
  void kill();

 private:
  std::vector<RankEnding> in_threads(const std::function<Completion(int64_t rank)>& work);
  BackendOptions options_of_rank(BackendOptions options, int64_t rank) const;

  std::unique_ptr<Agents> own_agents_;
  Agents* agents_ = nullptr;
  Descriptor store_;       // where torch.distributed's ranks find each other
  Descriptor start_line_;  // where workers wait for each other before a timed call
  SharedByRanks row_;
  std::vector<std::unique_ptr<AgentLink>> links_;
  std::vector<std::optional<WorkerClient>> backends_;
  std::vector<RankEnding> opening_;
};

}  // namespace moecheck
