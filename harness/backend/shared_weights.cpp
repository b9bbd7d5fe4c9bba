#include "harness/backend/shared_weights.h"

#include <mutex>
#include <stdexcept>

#include "reference/core/parallel.h"
#include "reference/layouts/weight_layout.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Unlike stacked_experts(), it asks for no particular names, which a layout may change.
class MappedExperts final : public ExpertStore {
 public:
  MappedExperts(const SharedWeights& shared, const ExpertStore& source)
      : count_(source.count()), types_(source.types()) {
    const auto mapping = std::make_shared<Mapping>(shared.file, Mapping::Access::Read);
    for (const Region& region : shared.regions) {
      if (!types_.contains(region.name)) continue;
      stacked_[region.name] =
          Tensor::view(region.type.dtype, region.type.shape, mapping->at(region.offset), mapping);
    }
  }

  int64_t count() const override { return count_; }
  TensorTypes types() const override { return types_; }

  TensorMap expert(int64_t local_index) const override {
    TensorMap tensors;
    for (const auto& [name, tensor] : stacked_) tensors[name] = tensor[local_index];
    return tensors;
  }

 private:
  int64_t count_;
  TensorTypes types_;
  TensorMap stacked_;
};

void write_experts(const SharedWeights& shared, const ExpertStore& store) {
  const TensorTypes types = store.types();
  std::mutex writing;  // Linux lets one thread write at a time, and would have the others spin
  parallel_for(store.count(), [&](int64_t index) {
    const TensorMap expert = store.expert(index);
    const std::scoped_lock lock(writing);
    for (const Region& region : shared.regions) {
      if (!types.contains(region.name)) continue;
      const std::span<const std::byte> bytes = require_tensor(expert, region.name).bytes();
      const int64_t stride = region.bytes / store.count();
      if (std::ssize(bytes) != stride) throw std::logic_error("an expert differs from its store's types");
      write_at(shared.file, region.offset + index * stride, bytes);
    }
  });
}

}  // namespace

std::string layout_for(const Problem& problem, const std::string& backend_layout) {
  const bool arranged = op_of(problem) == Op::MoeLayer && !same_name(backend_layout, kCanonical);
  return arranged ? backend_layout : std::string(kCanonical);
}

Problem in_layout(const Problem& canonical, const std::string& layout) {
  return layout == kCanonical ? canonical : arrange_weights(canonical, layout);
}

TensorTypes weight_types(const Problem& problem) {
  TensorTypes types = types_of(problem.weights);
  if (!problem.experts) return types;
  for (auto [name, type] : problem.experts->types()) {
    type.shape.insert(type.shape.begin(), problem.experts->count());
    types[name] = type;
  }
  return types;
}

SharedWeights share_weights(const Problem& arranged) {
  RegionPlanner planner;
  SharedWeights shared{.regions = planner.place_all(weight_types(arranged))};
  shared.file = create_memory_file(planner.file_size());
  for (const Region& region : shared.regions) {
    const std::vector<std::byte> guard(region.guard, kReadGuard);
    for (const int64_t at : {region.begin(), region.offset + region.bytes}) write_at(shared.file, at, guard);
    if (const Tensor weight = find_tensor(arranged.weights, region.name)) {
      write_at(shared.file, region.offset, weight.bytes());
    }
  }
  if (arranged.experts) write_experts(shared, *arranged.experts);
  seal(shared.file);
  if (arranged.experts) shared.experts = std::make_shared<MappedExperts>(shared, *arranged.experts);
  return shared;
}

}  // namespace moecheck
