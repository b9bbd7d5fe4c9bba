#include "reference/core/problem.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

constexpr std::array<std::string_view, 10> kExpertTensors{"w13", "w13_scale", "w13_scale2", "w13_zero", "b13",
                                                          "w2",  "w2_scale",  "w2_scale2",  "w2_zero",  "b2"};
constexpr std::array<std::string_view, 9> kInputTensors{
    "x", "topk_ids", "topk_weights", "logits", "input_ids", "z", "a", "a_scale", "a_scale2"};

class StackedExperts final : public ExpertStore {
 public:
  explicit StackedExperts(TensorMap tensors)
      : tensors_(std::move(tensors)), count_(require_tensor(tensors_, "w13").dim(0)) {
    for (const auto& [name, tensor] : tensors_) {
      if (tensor.rank() == 0 || tensor.dim(0) != count_) {
        refuse("'{}' has shape {}, but its first axis must be the {} experts of 'w13'", name,
               to_string(tensor.shape()), count_);
      }
    }
  }

  int64_t count() const override { return count_; }

  TensorTypes types() const override {
    TensorTypes types = types_of(tensors_);
    for (auto& [name, type] : types) type.shape.erase(type.shape.begin());
    return types;
  }

  TensorMap expert(int64_t local_index) const override {
    TensorMap result;
    for (const auto& [name, tensor] : tensors_) result[name] = tensor[local_index];
    return result;
  }

  const TensorMap& tensors() const { return tensors_; }

 private:
  TensorMap tensors_;
  int64_t count_;
};

}  // namespace

std::shared_ptr<const ExpertStore> stacked_experts(TensorMap tensors) {
  return std::make_shared<StackedExperts>(std::move(tensors));
}

TensorMap stack_experts(const ExpertStore& store) {
  if (const auto* stacked = dynamic_cast<const StackedExperts*>(&store)) return stacked->tensors();
  TensorMap result;
  for (auto [name, type] : store.types()) {
    type.shape.insert(type.shape.begin(), store.count());
    result[name] = Tensor::uninitialized(type.dtype, type.shape);
  }
  parallel_for(store.count(), [&](int64_t index) {
    const TensorMap expert = store.expert(index);
    for (const auto& [name, stacked] : result) {
      Tensor slot = stacked[index];
      const std::span<const std::byte> bytes = require_tensor(expert, name).bytes();
      if (bytes.size() != slot.bytes().size())
        throw std::logic_error("an expert differs from its store's types");
      std::ranges::copy(bytes, slot.mutable_bytes().begin());
    }
  });
  return result;
}

Tensor Problem::find(std::string_view name) const {
  const Tensor input = find_tensor(inputs, name);
  return input ? input : find_tensor(weights, name);
}

double expert_bytes(const Problem& problem) {
  return problem.experts ? byte_size(problem.experts->types()) * static_cast<double>(problem.experts->count())
                         : 0;
}

Problem make_problem(Params params, const TensorMap& tensors) {
  Problem problem{.params = std::move(params)};
  TensorMap experts;
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::find(kExpertTensors, name) != kExpertTensors.end()) {
      experts[name] = tensor;
    } else if (std::ranges::find(kInputTensors, name) != kInputTensors.end()) {
      problem.inputs[name] = tensor;
    } else {
      problem.weights[name] = tensor;
    }
  }
  if (!experts.empty()) problem.experts = stacked_experts(std::move(experts));
  return problem;
}

TensorMap all_tensors(const Problem& problem) {
  TensorMap tensors = problem.experts ? stack_experts(*problem.experts) : TensorMap();
  tensors.insert(problem.weights.begin(), problem.weights.end());
  tensors.insert(problem.inputs.begin(), problem.inputs.end());
  return tensors;
}

}  // namespace moecheck
