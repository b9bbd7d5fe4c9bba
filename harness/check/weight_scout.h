#pragma once

#include "harness/backend/backend.h"

namespace moecheck {

// Stands in for a backend in a rehearsal, and only makes the weights of each call, so that the real backend
// need not wait for them. Every output is zero.
class WeightScout final : public Backend {
 public:
  static constexpr size_t kMostSets = 8;  // each is an open file
  // It gives `acceptance` to every case, and stops making weights once it holds `most_bytes`.
  WeightScout(BackendDescription description, Acceptance acceptance, WeightCache& cache, double most_bytes);

  // The cache finds them for as long as they are held.
  std::vector<std::shared_ptr<const SharedWeights>> take_weights() { return std::move(weights_); }

  const BackendDescription& description() const override { return description_; }
  Acceptance accept(const Case& /*test*/, const std::string& /*tactic*/) override { return acceptance_; }
  RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) override;
  RunResult replay(const Case& test) override { return run(test, "", {}); }

  // These bring no new weights.
  Repeats repeat(const Case& /*test*/, const std::string& /*tactic*/, const Tensor& /*expected_out*/,
                 int64_t /*calls*/) override {
    return {not_made()};
  }
  Timing time(const Case& /*test*/, const std::string& /*tactic*/,
              const TimingOptions& /*options*/) override {
    return {{not_made()}};
  }
  Completion capture(const Case& /*test*/, const std::string& /*tactic*/,
                     const RunOptions& /*options*/) override {
    return not_made();
  }
  Completion release_graph() override { return not_made(); }
  Ceilings ceilings() override { return {not_made()}; }
  void restart() override {}
  std::map<std::string, std::string> loaded_code() override { return {}; }

 private:
  static Completion not_made() { return {Skipped{"the call was not made"}}; }

  BackendDescription description_;
  Acceptance acceptance_;
  WeightCache* cache_;
  double spare_bytes_;
  std::vector<std::shared_ptr<const SharedWeights>> weights_;
};

}  // namespace moecheck
