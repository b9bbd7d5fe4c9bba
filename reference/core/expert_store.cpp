#include "reference/core/expert_store.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "reference/core/error.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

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

class ComputedExperts final : public ExpertStore {
 public:
  ComputedExperts(int64_t count, TensorTypes types, std::function<TensorMap(int64_t)> expert)
      : count_(count), types_(std::move(types)), expert_(std::move(expert)) {}

  int64_t count() const override { return count_; }
  TensorTypes types() const override { return types_; }
  TensorMap expert(int64_t local_index) const override { return expert_(local_index); }

 private:
  int64_t count_;
  TensorTypes types_;
  std::function<TensorMap(int64_t)> expert_;
};

}  // namespace

std::shared_ptr<const ExpertStore> computed_experts(int64_t count, TensorTypes types,
                                                    std::function<TensorMap(int64_t local)> expert) {
  return std::make_shared<ComputedExperts>(count, std::move(types), std::move(expert));
}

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

}  // namespace moecheck
