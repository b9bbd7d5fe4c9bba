#pragma once

#include "harness/backend/backend.h"

namespace moecheck {

// A backend in one worker process.
class WorkerClient final : public Backend {
 public:
  // Starts the worker; description() says whether that worked.
  WorkerClient(BackendLocation location, std::shared_ptr<WeightCache> weights, BackendOptions options = {});
  // Lets the worker release its device and exit by itself, as sanitizers need.
  ~WorkerClient() override;

  const BackendDescription& description() const override;
  OfferedTactics tactics_for(const Case& test) override;
  TuningTables tuning_tables() override;
  Acceptance accept(const Case& test, const std::string& tactic) override;
  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) override;
  Timing time(const Case& test, const std::string& tactic, const TimingOptions& options) override;
  Repeats repeat(const Case& test, const std::string& tactic, const Tensor& expected_out,
                 int64_t calls) override;
  Ceilings ceilings() override;
  void restart() override;
  std::map<std::string, std::string> loaded_code() override;
  Completion capture(const Case& test, const std::string& tactic, const RunOptions& options) override;
  RunResult replay(const Case& test) override;
  Completion release_graph() override;

 private:
  class Requests;
  std::unique_ptr<Requests> requests_;
};

}  // namespace moecheck
