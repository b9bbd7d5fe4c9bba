#include "token_steps.h"

#include <algorithm>
#include <functional>

namespace cpu_backend {

float routed_scale(const Call& call) { return static_cast<float>(moecheck_real(&call, "routed_scale", 1)); }

bool adds_shared_last(const Call& call) {
  return routed_scale(call) != 1 && moecheck_int(&call, "shared_fused", 0) == 0;
}

Rows finish_routed(const Call& call, Rows sums) {
  const float scale = routed_scale(call);
  for (float& value : sums.values) value *= scale;
  return sums;
}

void add_rows(const Rows& terms, Rows& sums) {
  std::ranges::transform(sums.values, terms.values, sums.values.begin(), std::plus());
}

}  // namespace cpu_backend
