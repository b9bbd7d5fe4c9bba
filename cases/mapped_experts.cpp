#include "cases/mapped_experts.h"

namespace moecheck {
namespace {

class ExpertFunction final : public ExpertStore {
 public:
  ExpertFunction(int64_t count, TensorTypes types, std::function<TensorMap(int64_t)> expert)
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

void extend_weights_id(Case& test, std::string_view change) {
  // Weights without a name are never taken for any others.
  if (!test.weights_id.empty()) test.weights_id.append(" / ").append(change);
}

void replace_experts(Case& test, std::string_view change, int64_t count,
                     std::function<TensorMap(int64_t local)> expert) {
  test.problem.experts =
      std::make_shared<ExpertFunction>(count, test.problem.experts->types(), std::move(expert));
  extend_weights_id(test, change);
}

}  // namespace moecheck
