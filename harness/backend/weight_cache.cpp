#include "harness/backend/weight_cache.h"

#include <algorithm>

#include "harness/backend/available_memory.h"
#include "harness/backend/shared_weights.h"

namespace moecheck {
namespace {

// Enough to alternate two sets of weights, each in two layouts.
constexpr size_t kMostKept = 4;
// The properties of a small case need a dozen sets, which the next case mostly needs again.
constexpr size_t kMostSmallKept = 64;
constexpr int64_t kMostBytesOfSmall = int64_t{64} << 20;

int64_t size_of_weights(const Problem& problem) {
  RegionPlanner planner;
  planner.place_all(weight_types(problem));
  return planner.file_size();
}

}  // namespace

// The right to make some weights, for which other threads wait.
class WeightCache::Claim {
 public:
  Claim(WeightCache& cache, Key key) : cache_(cache), key_(std::move(key)) {
    std::unique_lock lock(cache_.mutex_);
    cache_.one_is_made_.wait(lock, [&] { return cache_.being_made_.insert(key_).second; });
  }
  ~Claim() {
    const std::scoped_lock lock(cache_.mutex_);
    cache_.being_made_.erase(key_);
    cache_.one_is_made_.notify_all();
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

 private:
  WeightCache& cache_;
  Key key_;
};

Case WeightCache::reuse(const Case& test) const {
  Case result = test;
  if (const auto shared = find(test.weights_id, std::string(kCanonical)))
    result.problem.experts = shared->experts;
  return result;
}

std::shared_ptr<const SharedWeights> WeightCache::get(const Case& test, const std::string& layout) {
  std::shared_ptr<const SharedWeights> shared = find(test.weights_id, layout);
  if (shared) {
    // Whoever made them early holds them, and frees them off this thread.
    if (recent_.remove(shared) == 0) return shared;
  } else {
    // Twice their size, to leave room for a backend's own copy.
    const int64_t bytes = size_of_weights(in_layout(test.problem, layout));
    while (!recent_.empty() && (is_full() || !fits_in_memory(2 * bytes))) recent_.pop_back();
    shared = make_early(test, layout);
  }
  while (is_full()) recent_.pop_back();
  recent_.push_front(shared);
  return shared;
}

std::shared_ptr<const SharedWeights> WeightCache::make_early(const Case& test, const std::string& layout) {
  const Claim claim(*this, {test.weights_id, layout});
  if (auto known = find(test.weights_id, layout)) return known;
  require_memory(size_of_weights(in_layout(test.problem, layout)), "the weights");
  SharedWeights made = share_weights(in_layout(reuse(test).problem, layout));
  made.weights_id = test.weights_id;
  made.layout = layout;
  auto shared = std::make_shared<const SharedWeights>(std::move(made));
  const std::scoped_lock lock(mutex_);
  std::erase_if(alive_, [](const auto& entry) { return entry.second.expired(); });
  if (!test.weights_id.empty()) alive_.try_emplace({test.weights_id, layout}, shared);
  return shared;
}

std::shared_ptr<const SharedWeights> WeightCache::find(const std::string& weights_id,
                                                       const std::string& layout) const {
  const std::scoped_lock lock(mutex_);
  const auto found = alive_.find({weights_id, layout});
  return found != alive_.end() ? found->second.lock() : nullptr;
}

bool WeightCache::is_full() const {
  int64_t bytes = 0;
  for (const auto& shared : recent_) {
    for (const Region& region : shared->regions) bytes += region.extent();
  }
  return recent_.size() >= (bytes > kMostBytesOfSmall ? kMostKept : kMostSmallKept);
}

}  // namespace moecheck
