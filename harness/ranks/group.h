#pragma once

#include <functional>
#include <memory>

#include "harness/ranks/blame.h"

namespace moecheck {

class Crew;

// A collective backend as one: it takes whole cases, gives each rank its part, and joins what they return.
// Backend's members of the same names come here. After any rank's failure, all ranks start again.
class RankGroup {
 public:
  RankGroup(BackendLocation location, std::shared_ptr<WeightCache> weights, BackendOptions options);
  ~RankGroup();
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;

  const BackendDescription& description() const { return description_; }
  // For the latest request that failed.
  const Blame& blame() const { return blame_; }

  Acceptance accept(const Case& test, const std::string& tactic);
  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options);
  Timing time(const Case& test, const std::string& tactic, const TimingOptions& options);
  Ceilings ceilings();
  std::map<std::string, std::string> loaded_code();
  Completion capture(const Case& test, const std::string& tactic, const RunOptions& options);
  RunResult replay(const Case& test);
  Completion release_graph();

 private:
  // A request that the ranks answer alone leaves them in step even if only some refuse it.
  enum class Coupling : uint8_t { Alone, Together };
  using RankRequest = std::function<Completion(Backend& backend, const Case& own, int64_t rank)>;

  Completion start();
  Completion ask(const Case* test, Coupling coupling, const RankRequest& request);
  // Fills `answers` by rank, once all have accepted the case.
  template <typename Answer, typename Call>
  Completion call(const Case& test, const std::string& tactic, std::vector<Answer>& answers, Call call_rank);
  void drop_crew();

  BackendLocation location_;
  std::shared_ptr<WeightCache> weights_;
  BackendOptions options_;
  BackendDescription description_;
  std::unique_ptr<Crew> crew_;
  Blame blame_;
};

}  // namespace moecheck
