#include "cases/collective.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {

void check_collective(const LayerSpec& spec, bool static_scales, int64_t ranks) {
  const int64_t most = std::min(spec.experts, kMostCollectiveRanks);
  if (ranks < 1 || ranks > most)
    refuse("ranks must be from 1 to {} for {} experts, not {}", most, spec.experts, ranks);
  if (spec.ep.size > 1) refuse("ranks take a whole layer, and ep={} makes it one rank's part", spec.ep.size);
  if (spec.router && spec.router->valid_tokens)
    refuse("routing.valid_tokens counts the tokens of one call, and each rank makes a call of its own");
  if (spec.scheme.activations.per_tensor() && !static_scales)
    refuse("a dynamic per-tensor scale has no one meaning across ranks; add scales=static");
  if (spec.shared_scheme && spec.shared_scheme->activations.per_tensor())
    refuse("a shared expert's per-tensor scale has no one meaning across ranks");
}

void check_collective(const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  check_collective(spec, problem.find("x_scale") && problem.find("act_scale"), spec.collective.value().ranks);
  if (problem.find("expert_map")) refuse("ranks take a whole layer, and this one has an expert_map");
}

}  // namespace moecheck
