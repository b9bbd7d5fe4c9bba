// The probes of designs.h that look at the activation.
#include <algorithm>
#include <cmath>

#include "harness/identify/designs.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

// Pairs stay below the usual clamps, on a grid that every scheme's weights can spell.
constexpr float kLargestFactor = 7;
constexpr float kLeastUp = 0.25F;
constexpr float kGridSteps = 1024;
constexpr size_t kPairsPerPin = 16;

float on_grid(float value) { return std::nearbyint(value * kGridSteps) / kGridSteps; }

bool rounds_z(const Profile& profile) {
  return profile.rounds(RoundingPoint::Gemm1) || (profile.gemm1.narrow_splits && profile.gemm1.splits > 1);
}

// f(g) under a profile.
std::vector<float> gate_factors(const ProbeLayer& layer, const Profile& profile,
                                std::span<const float> gates) {
  Activation function = layer.line().activation;
  function.gated = false;
  std::vector<float> factors(gates.size());
  activate(function, profile.activation_arithmetic(*layer.scheme().dtype), gates, factors);
  return factors;
}

// A group of h whose largest value, and so its scale, is fixed by one pair: the pin.
class PinnedGroup {
 public:
  PinnedGroup(const ProbeLayer& layer, const Profile& profile, const Random& random)
      : dtype_(*layer.scheme().dtype),
        pin_{round_to(kBf16, 0.5F + 6 * random.uniform(0) * random.uniform(1)),
             round_to(kBf16, 2 * random.gain(2))},
        top_(gate_factors(layer, profile, {&pin_.gate, 1})[0] * pin_.up),
        act_scale_(layer.static_scale(top_, random.gain(3) + 0.5F)) {
    const Quantization& activations = layer.scheme().activations;
    const bool quantized = activations.scaled() && profile.act_quant != "none";
    rounds_ = !quantized || profile.rounds(RoundingPoint::Act);
    if (rounds_) top_ = round_to(dtype_, top_);
    if (quantized) {
      quantizer_.emplace(activations, profile.act_quant,
                         layer.line().static_scales ? std::optional(act_scale_) : std::nullopt, top_);
    } else if (profile.route_quant) {  // which h meets next, since GEMM2 copies it
      quantizer_.emplace(find_scheme(profile.route_quant->scheme).activations, profile.route_quant->variant);
    }
    if (quantizer_) scale_ = quantizer_->scale_for(top_);
  }

  // Magnitudes below the pin's that give another code than the float before them.
  std::vector<float> edges(const Random& random) const {
    std::vector<float> found;
    for (int64_t draw = 0; draw < 48; ++draw) {
      auto low = std::bit_cast<uint32_t>(top_ * std::fabs(spread_value(random, draw, 5)));
      auto high = std::bit_cast<uint32_t>(top_ * 0.97F);
      const float first = seen(std::bit_cast<float>(low));
      if (low >= high || seen(std::bit_cast<float>(high)) == first) continue;
      while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (seen(std::bit_cast<float>(middle)) == first ? low : high) = middle;
      }
      found.push_back(std::bit_cast<float>(high));
    }
    std::ranges::sort(found);
    found.erase(std::ranges::unique(found).begin(), found.end());
    return found;
  }

  Probe probe(const ProbeLayer& layer, ProbeKind kind, std::span<const GateAndUp> pairs,
              int64_t experts) const {
    std::vector<GateAndUp> pinned(experts * layer.line().intermediate, pin_);
    for (size_t i = 0, next = 0; i < pinned.size() && !pairs.empty(); ++i) {
      if (i % layer.line().intermediate % kPairsPerPin != 0) pinned[i] = pairs[next++ % pairs.size()];
    }
    return pair_probe(layer, kind, pinned, act_scale_);
  }

 private:
  float seen(float h) const {
    if (rounds_) h = round_to(dtype_, h);
    return quantizer_ ? quantizer_->round_trip(h, scale_) : h;
  }

  const Format& dtype_;
  GateAndUp pin_;
  float top_;
  float act_scale_;
  bool rounds_ = true;
  std::optional<GroupQuantizer> quantizer_;
  GroupScale scale_;
};

// A g at which two profiles differ, with the magnitudes of f(g) in ascending order.
struct Disagreement {
  float gate;
  float low;
  float high;
};

std::vector<Disagreement> disagreements(const ProbeLayer& layer, const Profile& one, const Profile& other) {
  std::vector<float> gates;
  // A rounded f(g) differs at few g, so more are tried where weights can spell them.
  const bool rare =
      !rounds_z(one) && (one.rounds(RoundingPoint::ActFn) || one.rounds(RoundingPoint::ActSteps));
  const float steps = rare && !layer.scheme().activations.scaled() ? 64 * kGridSteps : kGridSteps;
  const auto last = static_cast<int>(kLargestFactor * steps);
  for (int step = -last; step <= last; ++step) gates.push_back(static_cast<float>(step) / steps);
  if (rounds_z(one)) round_all(*layer.scheme().dtype, gates);
  gates.erase(std::ranges::unique(gates).begin(), gates.end());
  const std::vector<float> first = gate_factors(layer, one, gates);
  const std::vector<float> second = gate_factors(layer, other, gates);
  std::vector<Disagreement> found;
  for (size_t i = 0; i < gates.size(); ++i) {
    const float a = std::fabs(first[i]);
    const float b = std::fabs(second[i]);
    if (a != b) found.push_back({gates[i], std::min(a, b), std::max(a, b)});
  }
  return found;
}

// Pairs whose two values of h lie on both sides of an edge. `format` is what u is rounded to.
std::vector<GateAndUp> straddling_pairs(std::span<const Disagreement> gates, std::span<const float> edges,
                                        const Format& format) {
  std::vector<GateAndUp> pairs;
  std::vector<float> ups(gates.size());
  for (const float edge : edges) {
    for (size_t i = 0; i < gates.size(); ++i) ups[i] = on_grid(edge / gates[i].high);
    round_all(format, ups);
    for (size_t i = 0; i < gates.size(); ++i) {
      const float up = ups[i];
      if (gates[i].low * up < edge && gates[i].high * up >= edge && up >= kLeastUp && up < kLargestFactor)
        pairs.push_back({gates[i].gate, up});
    }
  }
  return pairs;
}

std::optional<Probe> separating_probe(const ProbeLayer& layer, const Profile& profile, const Profile& rival) {
  constexpr int64_t kMostPairsTried = 3'000'000;
  constexpr int64_t kMostPins = 128;
  const std::vector<Disagreement> gates = disagreements(layer, profile, rival);
  const Random random = layer.random("activation edge").of(rival.act_math.text(layer.line().activation.kind));
  int64_t tried = 0;
  for (int64_t pin = 0; pin < kMostPins && tried < kMostPairsTried && !gates.empty(); ++pin) {
    const PinnedGroup group(layer, profile, random[pin]);
    const std::vector<float> edges = group.edges(random[pin].of("edges"));
    const std::vector<GateAndUp> pairs =
        straddling_pairs(gates, edges, rounds_z(profile) ? *layer.scheme().dtype : kF32);
    if (!pairs.empty()) return group.probe(layer, ProbeKind::ActivationEdge, pairs, 1);
    tried += std::ssize(gates) * std::ssize(edges);
  }
  return std::nullopt;
}

}  // namespace

Probe activation_probe(const ProbeLayer& layer) {
  const Random random = layer.random("activation");
  std::vector<GateAndUp> pairs(3 * layer.line().intermediate);
  for (int64_t i = 0; i < std::ssize(pairs); ++i) {
    // A very negative g shows a sigmoid that is made from tanh.
    const bool negative = i / layer.line().intermediate == 1;
    pairs[i] = {on_grid(negative ? -7 - 2 * random.uniform(i) : 6 * random.uniform(i) - 2),
                on_grid(4 * spread_value(random.of("up"), i, 2))};
  }
  return pair_probe(layer, ProbeKind::Activation, pairs, layer.static_scale(16));
}

Probe aimed_activation_probe(const ProbeLayer& layer, const Profile& profile) {
  constexpr int64_t kExperts = 3;
  const Random random = layer.random("aimed");
  const PinnedGroup group(layer, profile, random.of("pin"));
  const std::vector<float> edges = group.edges(random.of("edges"));
  std::vector<float> gates(edges.empty() ? 0 : 4 * kExperts * layer.line().intermediate);
  for (int64_t i = 0; i < std::ssize(gates); ++i) gates[i] = on_grid(8 * random.uniform(i) - 2);
  const std::vector<float> factors = gate_factors(layer, profile, gates);
  const auto jitter = static_cast<float>(ulp(*layer.scheme().dtype, 1) / 2);
  std::vector<GateAndUp> pairs;
  for (int64_t i = 0; i < std::ssize(gates); ++i) {
    const float h = edges[i % edges.size()] * (1 + jitter * (random.of("jitter").uniform(i) - 0.5F));
    const float up = on_grid(h / std::fabs(factors[i]));
    if (up >= kLeastUp && up < kLargestFactor) pairs.push_back({gates[i], up});
  }
  return group.probe(layer, ProbeKind::Activation, pairs, kExperts);
}

Probes activation_edge_probes(const ProbeLayer& layer, const Profile& profile,
                              std::span<const Profile> rivals) {
  Probes probes;
  for (const Profile& rival : rivals) {
    const auto tells = [&](const Probe& probe) {
      return layer.predict(probe, profile) != layer.predict(probe, rival);
    };
    if (rival == profile || std::ranges::any_of(probes, tells)) continue;
    if (std::optional<Probe> probe = separating_probe(layer, profile, rival))
      probes.push_back(std::move(*probe));
  }
  return probes;
}

Probes table_probes(const ProbeLayer& layer) {
  const CaseLine& line = layer.line();
  const int64_t width = std::min(line.intermediate, line.hidden);
  if (line.scheme.activations.scaled() || width < 2) return {};
  WeightDraft w13 = layer.blank_w13();
  for (int64_t row = 0; row < w13.rows(); ++row) w13.select(row, row < width ? row : 0, 1);
  Probe probe{ProbeKind::Table, {layer.expert(w13, transparent_w2(layer))}};
  const Format& dtype = *line.scheme.dtype;
  int64_t col = width;
  for (uint32_t code = encode(dtype, 0x1p-8); code < encode(dtype, 32); ++code) {
    for (const float sign : {1.0F, -1.0F}) {
      if (col == width) {
        probe.tokens.push_back({std::vector<float>(line.hidden, 1)});
        col = 1;
      }
      probe.tokens.back().x[col++] = sign * decode(dtype, code);
    }
  }
  return {probe};
}

}  // namespace moecheck
