#pragma once

#include <memory>

#include "reference/core/params.h"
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

// A store over tensors whose first axis is the expert.
std::shared_ptr<const ExpertStore> stacked_experts(TensorMap tensors);
// The reverse: every expert, in tensors whose first axis is the expert.
TensorMap stack_experts(const ExpertStore& store);

// One call of one op, named as in docs/ops.md.
struct Problem {
  Params params;
  TensorMap inputs;   // change from call to call: x, logits, topk_ids, ...
  TensorMap weights;  // stay, and have no expert axis: router_weight, shared_w13, ...
  std::shared_ptr<const ExpertStore> experts;  // null for ops without experts

  // An input or a weight; absent if there is none.
  Tensor find(std::string_view name) const;
};

// The size of all its experts.
double expert_bytes(const Problem& problem);

// Sorts tensors into inputs, weights and experts by their names.
Problem make_problem(Params params, const TensorMap& tensors);
// The reverse. It reads every expert.
TensorMap all_tensors(const Problem& problem);

}  // namespace moecheck
