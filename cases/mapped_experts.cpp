#include "cases/mapped_experts.h"

namespace moecheck {

void extend_weights_id(Case& test, std::string_view change) {
  // Weights without a name are never taken for any others.
  if (!test.weights_id.empty()) test.weights_id.append(" / ").append(change);
}

void replace_experts(Case& test, std::string_view change, int64_t count,
                     std::function<TensorMap(int64_t local)> expert) {
  test.problem.experts = computed_experts(count, test.problem.experts->types(), std::move(expert));
  extend_weights_id(test, change);
}

}  // namespace moecheck
