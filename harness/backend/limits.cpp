#include "harness/backend/limits.h"

#include <algorithm>

#include "cases/tokens.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

std::optional<std::string> slot_objection(const Limits& limits, const Tensor& topk_ids, int64_t experts) {
  if (!topk_ids || (limits.repeated_slots && limits.empty_slots)) return std::nullopt;
  for (int64_t token = 0; token < topk_ids.dim(0); ++token) {
    std::vector<int64_t> ids = to_integers(topk_ids[token]);
    const bool has_empty = std::erase_if(ids, [&](int64_t id) { return id < 0 || id >= experts; }) > 0;
    if (has_empty && !limits.empty_slots) return "it takes no slot without an expert";
    std::ranges::sort(ids);
    if (!limits.repeated_slots && std::ranges::adjacent_find(ids) != ids.end())
      return "it takes no token that names an expert twice";
  }
  return std::nullopt;
}

}  // namespace

Limits read_limits(const Params& description) {
  Limits limits{.repeated_slots = description.flag("repeated_slots", true),
                .empty_slots = description.flag("empty_slots", true)};
  const Params largest = description.under("max.");
  largest.allow_only({kLimitedSizes.begin(), kLimitedSizes.end()}, "size limit");
  for (const auto& [name, value] : largest.entries()) {
    if (largest.integer(name) < 1) refuse("'max.{}' cannot be {}", name, largest.integer(name));
    limits.largest[name] = largest.integer(name);
  }
  return limits;
}

std::optional<std::string> limit_objection(const Limits& limits, const Problem& layer) {
  const LayerSpec& spec = layer_spec(layer);
  const bool grouped = spec.packing.grouped();
  const std::array sizes{token_count(layer), layer.experts->count(), grouped ? 1 : spec.top_k, spec.hidden,
                         spec.intermediate};
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto limit = limits.largest.find(kLimitedSizes.at(i));
    if (limit != limits.largest.end() && sizes.at(i) > limit->second)
      return fmt::format("{} must be at most {}", limit->first, limit->second);
  }
  return grouped ? std::nullopt : slot_objection(limits, layer.find("topk_ids"), spec.routable_experts());
}

CaseLine within_limits(CaseLine line, const Limits& limits) {
  if (line.op != Op::MoeLayer) return line;
  const std::array sizes{&line.tokens, &line.experts, &line.router.top_k, &line.hidden, &line.intermediate};
  const std::array<int64_t, sizes.size()> ranks{1, line.ep.size * std::max<int64_t>(line.ranks, 1), 1, 1,
                                                line.tp.size};
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto limit = limits.largest.find(kLimitedSizes.at(i));
    if (limit != limits.largest.end() && *sizes.at(i) / ranks.at(i) > limit->second)
      *sizes.at(i) = limit->second * ranks.at(i);
  }
  line.router.top_k = std::min(line.top_k(), line.experts);
  return line;
}

SizeMultiples multiples_of(const BackendDescription& backend) {
  return {backend.hidden_multiple, backend.intermediate_multiple};
}

}  // namespace moecheck
