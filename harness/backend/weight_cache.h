// Weights in sealed shared memory: made once, for every backend and for the reference.
#pragma once

#include <list>
#include <memory>
#include <string>

#include "cases/case.h"

namespace moecheck {

struct SharedWeights;

// Holds the weights of the last few weights_ids, so run the cases that share weights one after another.
class WeightCache {
 public:
  // `test` with its experts read from shared memory, if a backend has had them made in the canonical layout.
  // Otherwise `test` as it is, whose store makes only the experts in use.
  Case reuse(const Case& test) const;

  // Throws CallFailed (Skipped) if they do not fit in memory, and InputError if the layout cannot take them.
  std::shared_ptr<const SharedWeights> get(const Case& test, const std::string& layout);

 private:
  std::shared_ptr<const SharedWeights> find(const std::string& weights_id, const std::string& layout) const;

  std::list<std::shared_ptr<const SharedWeights>> recent_;  // the newest first
};

}  // namespace moecheck
