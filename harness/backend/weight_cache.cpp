#include "harness/backend/weight_cache.h"

#include <algorithm>

#include "harness/backend/available_memory.h"
#include "harness/backend/shared_weights.h"

namespace moecheck {
namespace {

// Enough to alternate two sets of weights, each in two layouts.
constexpr size_t kMostKept = 4;

int64_t size_of_weights(const Problem& problem) {
  RegionPlanner planner;
  planner.place_all(weight_types(problem));
  return planner.file_size();
}

}  // namespace

Case WeightCache::reuse(const Case& test) const {
  Case result = test;
  if (const auto shared = find(test.weights_id, std::string(kCanonical)))
    result.problem.experts = shared->experts;
  return result;
}

std::shared_ptr<const SharedWeights> WeightCache::get(const Case& test, const std::string& layout) {
  std::shared_ptr<const SharedWeights> shared = find(test.weights_id, layout);
  if (!shared) {
    // Twice their size, to leave room for a backend's own copy.
    const int64_t bytes = size_of_weights(in_layout(test.problem, layout));
    while (!recent_.empty() && (recent_.size() >= kMostKept || !fits_in_memory(2 * bytes)))
      recent_.pop_back();
    require_memory(bytes, "the weights");
    SharedWeights made = share_weights(in_layout(reuse(test).problem, layout));
    made.weights_id = test.weights_id;
    made.layout = layout;
    shared = std::make_shared<const SharedWeights>(std::move(made));
  }
  recent_.remove(shared);
  recent_.push_front(shared);
  return shared;
}

std::shared_ptr<const SharedWeights> WeightCache::find(const std::string& weights_id,
                                                       const std::string& layout) const {
  const auto found = std::ranges::find_if(recent_, [&](const auto& shared) {
    return !weights_id.empty() && shared->weights_id == weights_id && shared->layout == layout;
  });
  return found != recent_.end() ? *found : nullptr;
}

}  // namespace moecheck
