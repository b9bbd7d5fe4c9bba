// edge_probes() of designs.h. A difference in the last bit of an fp32 value reaches a 16-bit output once in
// tens of thousands, unless that value is on the edge of a rounding. Bisection on the reference puts it
// there.
#include <algorithm>
#include <cstring>

#include "harness/identify/designs.h"

namespace moecheck {
namespace {

// A last-bit difference shows on about one edge in three.
constexpr int64_t kEdgesPerGemm = 24;
constexpr int64_t kEdgesPerProbe = 8;
constexpr uint32_t kKnobRange = 1U << 17;

// One knob for each token, which moves that token's output only.
using Knobs = std::vector<uint32_t>;
using Tuning = std::function<Probe(const Knobs&)>;

void add_both_sides(const ProbeLayer& layer, const Profile& profile, const Tuning& tuned, size_t tokens,
                    Probes& probes) {
  Knobs low(tokens, 0);
  Knobs high(tokens, kKnobRange);
  const std::vector<float> start = layer.predict(tuned(low), profile);
  const size_t width = start.size() / tokens;
  for (uint32_t step = kKnobRange / 2; step > 0; step /= 2) {
    Knobs middle = low;
    for (uint32_t& knob : middle) knob += step;
    const std::vector<float> outputs = layer.predict(tuned(middle), profile);
    for (size_t token = 0; token < tokens; ++token) {
      const auto bytes = [&](const std::vector<float>& all) {
        return std::as_bytes(std::span(all).subspan(token * width, width));
      };
      (std::ranges::equal(bytes(start), bytes(outputs)) ? low : high)[token] = middle[token];
    }
  }
  probes.push_back(tuned(low));
  probes.push_back(tuned(high));
}

// The fp32 scales and the bias of one weight.
bool is_knob(const TensorMap::value_type& entry, std::string_view weight) {
  return entry.second.dtype() == DType::F32 &&
         std::string_view(entry.first).substr(1).starts_with(weight.substr(1));
}

TensorMap nudged(TensorMap expert, std::string_view weight, uint32_t ulps) {
  for (auto& entry : expert) {
    if (!is_knob(entry, weight)) continue;
    entry.second = entry.second.clone();
    for (uint32_t& bits : entry.second.mutable_values<uint32_t>()) bits += ulps;
  }
  return expert;
}

void add_gemm_edges(const ProbeLayer& layer, const Profile& profile, ProbeKind kind, Probes& probes) {
  const std::string_view weight = kind == ProbeKind::Gemm1Edge ? "w13" : "w2";
  const int64_t count = std::min(layer.line().experts, kEdgesPerProbe);
  // A scale for the whole call must stay put, so expert 0 is made larger and left alone.
  const bool anchored = kind == ProbeKind::Gemm1Edge && layer.has_dynamic_tensor_scale() && count > 1;
  for (int64_t first = 0; first < kEdgesPerGemm; first += count) {
    const Random random = layer.random(weight)[first];
    Probe base = dense_probe(layer, random, count);
    base.kind = kind;
    const TensorMap expert = base.experts[0];
    if (std::ranges::none_of(expert, [&](const auto& entry) { return is_knob(entry, weight); })) return;
    for (int32_t token = 0; token < count; ++token)
      base.tokens[token].routes = {{token, base.tokens[token].routes[0].weight}};
    const auto tuned = [&](const Knobs& knobs) {
      Probe probe = base;
      probe.experts.clear();
      for (int64_t i = 0; i < count; ++i) {
        const auto offset = static_cast<uint32_t>(random.of("offset").below(i, 1 << 21));
        probe.experts.push_back(nudged(expert, weight, anchored && i == 0 ? 1U << 23 : offset + knobs[i]));
      }
      return probe;
    };
    add_both_sides(layer, profile, tuned, count, probes);
  }
}

}  // namespace

// A third of the tokens tune their only route. The others tune a small last one, whose weight is a fine knob
// even when it is rounded: beside one term, or beside all the others.
Probes sum_edge_probes(const ProbeLayer& layer, const Profile& profile, const Random& random) {
  constexpr int64_t kTokens = 24;
  Probe base = dense_probe(layer, random, kTokens);
  base.kind = ProbeKind::SumEdge;
  base.shared_expert = layer.line().shared != SharedExpert::None && random.one_in(2, 2);
  const auto tuned = [&](const Knobs& knobs) {
    Probe probe = base;
    for (int64_t token = 0; token < kTokens; ++token) {
      std::vector<ProbeRoute>& routes = probe.tokens[token].routes;
      if (token % 3 == 0 || layer.line().unsummed || (routes.size() == 1 && !base.shared_expert)) {
        routes = {{0, std::bit_cast<float>(std::bit_cast<uint32_t>(routes[0].weight) + knobs[token])}};
        continue;
      }
      if (token % 3 == 1) routes.resize(base.shared_expert ? 1 : 2);
      // From 0, the first output to change is one that was on a tie.
      const int64_t start = token % 2 * random.of("start").below(token, kKnobRange);
      routes.back().weight = static_cast<float>(start + knobs[token]) * 0x1p-27F;
    }
    return probe;
  };
  Probes probes;
  add_both_sides(layer, profile, tuned, kTokens, probes);
  return probes;
}

Probes edge_probes(const ProbeLayer& layer, const Profile& profile) {
  Probes probes;
  add_gemm_edges(layer, profile, ProbeKind::Gemm1Edge, probes);
  add_gemm_edges(layer, profile, ProbeKind::Gemm2Edge, probes);
  std::ranges::move(sum_edge_probes(layer, profile, layer.random("sum edge")), std::back_inserter(probes));
  return probes;
}

}  // namespace moecheck
