#pragma once

#include <atomic>

#include "harness/ranks/agent_channel.h"
#include "harness/ranks/lockstep.h"
#include "harness/worker/seat.h"

namespace moecheck {

// What the seats of one crew share.
struct SeatRow {
  explicit SeatRow(int64_t ranks) : lockstep(ranks) {}

  Lockstep lockstep;
  std::string worker_id;  // by which the agents know the crew's workers
  int stack_signal = 0;   // makes a worker print its stack; 0: none does
  std::atomic<bool> agent_lost = false;
};

// A rank whose worker an agent runs.
class RankSeat final : public Seat {
 public:
  RankSeat(SeatRow& row, int64_t rank, AgentChannel& agent) : row_(row), rank_(rank), agent_(agent) {}

  int64_t rank() const override { return rank_; }
  void start(const std::vector<std::string>& command, const std::vector<std::string>& environment,
             const Descriptor& output, const Descriptor& socket) override;
  std::optional<cause::ProcessEnding> ending() override;
  void vacate() override { connected_ = false; }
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

  SeatRow& row_;
  int64_t rank_;
  AgentChannel& agent_;
  bool connected_ = false;
  bool stranded_ = false;
  bool stopped_ = false;
  bool agent_lost_ = false;
};

}  // namespace moecheck
