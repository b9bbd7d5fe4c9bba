#include "cases/collective.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {

void check_collective(const LayerSpec& spec, bool static_scales, const Collective& collective) {
  const int64_t ranks = collective.ranks;
  const int64_t most = std::min(spec.physical_experts(), kMostCollectiveRanks);
  if (ranks < 1 || ranks > most)
    refuse("ranks must be from 1 to {} for {} experts, not {}", most, spec.physical_experts(), ranks);
  if (spec.ep.size > 1) refuse("ranks take a whole layer, and ep={} makes it one rank's part", spec.ep.size);
  if (spec.router && spec.router->valid_tokens)
    refuse("routing.valid_tokens counts the tokens of one call, and each rank makes a call of its own");
  if (spec.quantized_x || spec.packing.grouped())
    refuse("ranks dispatch their tokens themselves, so they take neither quantized_x nor grouped rows");
  const bool is_dynamic = spec.scheme.activations.per_tensor() && !static_scales;
  if (is_dynamic && collective.scales == RankScales::None)
    refuse(
        "a dynamic per-tensor scale has no one meaning across ranks; add scales=static, or "
        "rank_scales=common or own");
  if (!is_dynamic && collective.scales != RankScales::None)
    refuse("rank_scales needs a dynamic per-tensor scale, as fp8_tensor has");
  if (is_dynamic && (spec.router || spec.weight_on == WeightOn::Input || spec.latent))
    refuse("rank_scales needs route=given, and goes with neither weight_on=input nor latent experts");
  if (spec.shared_scheme && spec.shared_scheme->activations.per_tensor())
    refuse("a shared expert's per-tensor scale has no one meaning across ranks");
}

void check_collective(const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  check_collective(spec, problem.find("x_scale") && problem.find("act_scale"), spec.collective.value());
  if (problem.find("expert_map")) refuse("ranks take a whole layer, and this one has an expert_map");
}

}  // namespace moecheck
