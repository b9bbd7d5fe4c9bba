#pragma once

#include <functional>
#include <memory>

#include "harness/ranks/failure_origin.h"

namespace moecheck {

class RankSet;

// A collective backend as one: it takes whole cases, gives each rank its part, and joins what they return.
// After any rank's failure, all ranks start again.
class RankGroup final : public Backend {
 public:
  RankGroup(BackendLocation location, std::shared_ptr<WeightCache> weights, BackendOptions options);
  ~RankGroup() override;

  // Where the latest failed request went wrong.
  const FailureOrigin& origin() const { return origin_; }

  const BackendDescription& description() const override { return description_; }
  OfferedTactics tactics_for(const Case& test) override;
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
  // A request that the ranks answer alone leaves them in step even if only some refuse it.
  enum class Coupling : uint8_t { Alone, Together };
  using RankRequest = std::function<Completion(Backend& backend, const Case& own, int64_t rank)>;

  Completion start();
  Completion ask(const Case* test, Coupling coupling, const RankRequest& request);
  // Fills `answers` by rank, once all have accepted the case.
  template <typename Answer, typename Call>
  Completion call(const Case& test, const std::string& tactic, std::vector<Answer>& answers, Call call_rank);
  void drop_ranks();

  BackendLocation location_;
  std::shared_ptr<WeightCache> weights_;
  BackendOptions options_;
  BackendDescription description_;
  std::unique_ptr<RankSet> ranks_;
  FailureOrigin origin_;
};

// A group if `options` ask for ranks, and else one worker.
std::unique_ptr<Backend> start_backend(BackendLocation location, std::shared_ptr<WeightCache> weights,
                                       BackendOptions options);

}  // namespace moecheck
