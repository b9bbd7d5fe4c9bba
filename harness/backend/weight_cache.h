// Weights in sealed shared memory: made once, for every backend and for the reference.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "cases/case.h"

namespace moecheck {

struct SharedWeights;

// Holds the weights of the last few weights_ids, so run the cases that share weights one after another. Any
// thread may call reuse() and make_early(), but only one get().
class WeightCache {
 public:
  // `test` with its experts read from shared memory, if a backend has had them made in the canonical layout.
  // Otherwise `test` as it is, whose store makes only the experts in use.
  Case reuse(const Case& test) const;

  // Throws CallFailed (Skipped) if they do not fit in memory, and InputError if the layout cannot take them.
  std::shared_ptr<const SharedWeights> get(const Case& test, const std::string& layout);
  // The same, but it drops no other weights, and these are found only while the result is held.
  std::shared_ptr<const SharedWeights> make_early(const Case& test, const std::string& layout);

 private:
  using Key = std::pair<std::string, std::string>;  // the id and the layout
  class Claim;
  std::shared_ptr<const SharedWeights> find(const std::string& weights_id, const std::string& layout) const;
  bool is_full() const;

  std::list<std::shared_ptr<const SharedWeights>> recent_;  // the newest first
  mutable std::mutex mutex_;
  std::set<Key> being_made_;
  std::condition_variable one_is_made_;
  std::map<Key, std::weak_ptr<const SharedWeights>> alive_;
};

}  // namespace moecheck
