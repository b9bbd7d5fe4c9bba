#include "harness/check/weight_scout.h"

#include <algorithm>

#include "harness/backend/shared_weights.h"
#include "reference/ops/ops.h"

namespace moecheck {

WeightScout::WeightScout(BackendDescription description, Acceptance acceptance, WeightCache& cache,
                         double most_bytes)
    : description_(std::move(description)),
      acceptance_(std::move(acceptance)),
      cache_(&cache),
      spare_bytes_(most_bytes) {
  // Then the rehearsal leaves out most calls that only repeat weights.
  acceptance_.stages.clear();
  acceptance_.claims.batch_invariant = false;
}

RunResult WeightScout::run(const Case& test, const std::string& /*tactic*/, const RunOptions& /*options*/) {
  if (spare_bytes_ > 0 && weights_.size() < kMostSets &&
      std::ranges::count(weights_, test.weights_id, &SharedWeights::weights_id) == 0) {
    weights_.push_back(cache_->make_early(test, layout_for(test.problem, description_.layout)));
    spare_bytes_ -= byte_size(weight_types(test.problem));
  }
  RunResult result;
  for (const auto& [name, type] : output_types(test.problem))
    result.outputs[name] = Tensor(type.dtype, type.shape);
  return result;
}

}  // namespace moecheck
