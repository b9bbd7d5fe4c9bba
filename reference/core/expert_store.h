#pragma once

#include <functional>
#include <memory>

#include "reference/core/tensor.h"

namespace moecheck {

// The weights that have an expert axis, one expert at a time, so that only the experts in use need be
// generated or read. Safe to call from several threads.
class ExpertStore {
 public:
  virtual ~ExpertStore() = default;
  virtual int64_t count() const = 0;
  // The types of what expert() returns: "w13", "w2", their scales and biases, without the expert axis.
  virtual TensorTypes types() const = 0;
  virtual TensorMap expert(int64_t local_index) const = 0;
};

// A store that makes each expert when it is asked for.
std::shared_ptr<const ExpertStore> computed_experts(int64_t count, TensorTypes types,
                                                    std::function<TensorMap(int64_t local)> expert);
// A store over tensors whose first axis is the expert.
std::shared_ptr<const ExpertStore> stacked_experts(TensorMap tensors);
// The reverse: every expert, in tensors whose first axis is the expert.
TensorMap stack_experts(const ExpertStore& store);

}  // namespace moecheck
