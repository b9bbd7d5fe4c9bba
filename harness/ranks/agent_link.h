#pragma once

#include <atomic>

#include "harness/backend/rank_link.h"
#include "harness/ranks/agent_channel.h"
#include "harness/ranks/lockstep.h"

namespace moecheck {

// What the links of one RankSet share.
struct SharedByRanks {
  explicit SharedByRanks(int64_t ranks) : lockstep(ranks) {}

  Lockstep lockstep;
  std::string worker_id;  // by which the agents know the set's workers
  int stack_signal = 0;   // makes a worker print its stack; 0: none does
  std::atomic<bool> agent_lost = false;
};

// A rank whose worker an agent runs.
class AgentLink final : public RankLink {
 public:
  AgentLink(SharedByRanks& row, int64_t rank, AgentChannel& agent) : row_(row), rank_(rank), agent_(agent) {}

  int64_t rank() const override { return rank_; }
  void start(const std::vector<std::string>& command, const std::vector<std::string>& environment,
             const Descriptor& output, const Descriptor& socket) override;
  std::optional<cause::ProcessEnding> ending() override;
  void disconnect() override { connected_ = false; }
  void probe() override;
  double largest(double value) override;
  void heed_others() override;

  void kill();
  void begin_request() { stranded_ = false; }
  bool is_connected() const { return connected_; }
  bool is_stranded() const { return stranded_; }
  bool is_stopped() const { return stopped_; }

 private:
  [[noreturn]] void strand();

  SharedByRanks& row_;
  int64_t rank_;
  AgentChannel& agent_;
  bool connected_ = false;
  bool stranded_ = false;
  bool stopped_ = false;
  bool agent_lost_ = false;
};

}  // namespace moecheck
