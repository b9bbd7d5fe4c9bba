#include "harness/identify/designs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moecheck {
namespace {

// Past this, every activation is linear in fp32.
constexpr float kLinearGate = 32;
// No scale group is narrower.
constexpr int64_t kPinSpacing = 16;
// The size of what does not cancel: below an fp32 accumulator's last bit, below a 13-bit one's, and near D's.
constexpr std::array kResidueLevels{0x1p-21F, 0x1p-14F, 0x1p-7F};

// Ones. In each group a pin makes a dynamic scale a power of two, so that they are quantized exactly.
std::vector<float> ones_with_pins(const ProbeLayer& layer) {
  std::vector<float> x(layer.line().hidden, 1);
  const Quantization& activations = layer.scheme().activations;
  if (!activations.scaled() || layer.scheme().fnuz) return x;
  const float largest = max_value(*activations.element);
  for (size_t col = 0; col < x.size(); col += kPinSpacing) x[col] = 2 * largest / power_of_two_above(largest);
  return x;
}

WeightDraft spelled_w13(const ProbeLayer& layer, std::span<const GateAndUp> pairs, int64_t first = 0) {
  WeightDraft w13 = layer.blank_w13();
  const int64_t width = layer.line().intermediate;
  const bool gated = layer.line().activation.gated;
  for (int64_t i = 0; i < width; ++i) {
    const GateAndUp& pair = pairs[(first + i) % pairs.size()];
    // Without a gate, the probes that hold it constant vary the only row instead.
    w13.spell(i, gated || pair.gate != kLinearGate ? pair.gate : pair.up * kLinearGate, kPinSpacing);
    if (gated) w13.spell(width + i, pair.up - layer.line().activation.beta, kPinSpacing);
  }
  return w13;
}

// Draws a value of either sign and below 2, with 2 to 8 significant bits.
float few_bits(const Random& random, int64_t index, int binades) {
  const auto bits = static_cast<int>(random.of("bits").below(index, 7));
  const auto value = std::bit_cast<uint32_t>(2 * spread_value(random, index, binades));
  return std::bit_cast<float>(value & ~((1U << (22 - bits)) - 1));
}

// A static scale with this significand puts values of few bits on ties, and has no exact reciprocal.
float tie_significand(const ProbeLayer& layer) {
  return layer.scheme().activations.global_scale ? 4.0F / 3 : 1.75F;
}

// A row whose largest magnitude has few bits too, and of which many values are simple fractions.
std::vector<float> tie_row(const Random& random, int64_t count, const Format& element) {
  std::vector<float> row(count);
  const int binades = std::min(useful_binades(element), 4);
  const float top = std::fabs(few_bits(random.of("top"), 0, 1));
  for (int64_t i = 0; i < count; ++i) {
    const float fraction = random.sign(i) * static_cast<float>(1 + random.below(i, 8)) / 8;
    const float value =
        random.of("kind").one_in(i, 3) ? top * fraction : few_bits(random.of("value"), i, binades);
    row[i] = std::clamp(value, -top, top);
  }
  return row;
}

std::vector<ProbeRoute> random_routes(const ProbeLayer& layer, const Random& random) {
  std::vector<int32_t> ids(std::min(layer.line().experts, layer.line().top_k() + 1));
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<ProbeRoute> routes;
  for (int64_t slot = 0; slot < layer.line().top_k(); ++slot) {
    std::swap(ids[slot], ids[slot + random.below(slot, std::ssize(ids) - slot)]);
    routes.push_back({ids[slot], random.of("weight").gain(slot) / 2});
  }
  return routes;
}

// Experts 0 and 1 give opposite results. They take the first and last slots, with small routes between.
std::vector<ProbeRoute> cancelling_routes(const ProbeLayer& layer, const Random& random, float excess) {
  const float weight = random.gain(0);
  std::vector<ProbeRoute> routes{{0, weight}};
  for (int32_t slot = 1; slot + 1 < layer.line().top_k(); ++slot)
    routes.push_back({slot + 1, std::fabs(spread_value(random, slot, 12)) * 0x1p-10F});
  if (layer.line().top_k() > 1) routes.push_back({1, weight * (1 + excess)});
  return routes;
}

// The same, but the two come first, and the small routes lie between them by expert id.
std::vector<ProbeRoute> cancelling_by_expert(const ProbeLayer& layer, const Random& random) {
  std::vector<ProbeRoute> routes = cancelling_routes(layer, random, 0);
  const auto last = static_cast<int32_t>((layer.line().top_k() - 1) | 1);
  if (routes.size() < 3 || last >= layer.line().experts) return routes;
  for (size_t slot = 1; slot + 1 < routes.size(); ++slot) --routes[slot].expert;
  routes.back().expert = last;
  std::swap(routes[1], routes.back());
  return routes;
}

Probe act_tie_probe(const ProbeLayer& layer) {
  const int64_t width = layer.line().intermediate;
  std::vector<GateAndUp> pairs;
  for (int64_t expert = 0; expert < 8; ++expert) {
    for (const float value : tie_row(layer.random("h")[expert], width, *layer.scheme().activations.element))
      pairs.push_back({kLinearGate, 2 * value});
  }
  return pair_probe(layer, ProbeKind::ActTies, pairs,
                    layer.static_scale(4 * kLinearGate, tie_significand(layer)));
}

// h is about 16 x, in one expert. The first column of x is the gate's.
Probe x_tie_probe(const ProbeLayer& layer, const Random& random, int64_t count) {
  const CaseLine& line = layer.line();
  WeightDraft w13 = layer.blank_w13();
  for (int64_t row = 0; row < w13.rows(); ++row) {
    const bool gate = line.activation.gated && row < line.intermediate;
    w13.select(row, gate ? 0 : row % line.intermediate % line.hidden, gate ? 16 : 1);
  }
  Probe probe{ProbeKind::XTies,
              {layer.expert(w13, transparent_w2(layer))},
              layer.static_scale(2, tie_significand(layer)),
              layer.static_scale(32)};
  for (int64_t token = 0; token < count; ++token) {
    probe.tokens.push_back({tie_row(random[token], line.hidden, *layer.scheme().activations.element)});
    probe.tokens.back().x[0] = 1;
  }
  return probe;
}

// Reads the same backwards. Every group's largest magnitude is 1, on which all scale formulas agree.
std::vector<float> mirrored_row(const ProbeLayer& layer, const Random& random, int64_t count,
                                const std::string& quantizer) {
  const Format& element = quantizer == "none" ? *layer.scheme().dtype : *layer.scheme().activations.element;
  // Beside narrow weights, 16-bit values must supply the range that overflows an fp32 significand.
  const bool supplies_range = element.bits == 16 && layer.scheme().weights.element->bits < 16;
  const int binades = supplies_range ? 20 : useful_binades(element);
  std::vector<float> row(count);
  for (int64_t i = 0; i < ceil_div(count, 2); ++i) {
    const float value = round_to(*layer.scheme().dtype, spread_value(random, i, binades));
    row[i] = row[count - 1 - i] = i % kPinSpacing == 0 ? 1 : value;
  }
  return row;
}

// A part of a split that is rounded to D hides its errors, unless its products cancel within it.
int64_t cancelling_depth(const ProbeLayer& layer, const GemmArithmetic& gemm, int64_t depth) {
  if (!gemm.narrow_splits) return depth;
  return std::min(depth, std::max({depth / gemm.splits, layer.scheme().weights.block_cols, kPinSpacing}));
}

Probe gemm2_probe(const ProbeLayer& layer, const Profile& profile, const Random& random, float gate,
                  float level) {
  const std::vector<float> row = mirrored_row(
      layer, random, cancelling_depth(layer, profile.gemm2, layer.line().intermediate), profile.act_quant);
  std::vector<GateAndUp> pairs;
  pairs.reserve(row.size());
  for (const float value : row) {
    // Weights cannot spell a tiny u, so g is made small instead.
    const bool tiny = std::fabs(value) < 0x1p-11F;
    pairs.push_back(tiny ? GateAndUp{gate * 0x1p-10F, value * 0x1p13F} : GateAndUp{gate, 4 * value});
  }
  WeightDraft w2 = layer.blank_w2();
  w2.fill_cancelling(random.of("w2"), row, 4, level, [&](int64_t col) { return std::ssize(row) - 1 - col; });
  return {ProbeKind::Gemm2,
          {layer.expert(spelled_w13(layer, pairs), w2)},
          layer.static_scale(2),
          layer.static_scale(4 * gate, random.gain(0) + 0.5F),
          {{ones_with_pins(layer)}}};
}

// x, z and y are so many binades below 1, and h twice as many as z.
struct Depths {
  int x;
  int z;
  int y;
};

Probe floor_probe(const ProbeLayer& layer, const Depths& depths) {
  const Random random = layer.random("floors")[depths.x + 64 * depths.z];
  // In fp16, a kernel that dequantizes its weights needs them to stay in range.
  const int most = layer.scheme().dtype == &kFp16 && layer.scheme().weights.blocked() ? 14 : 64;
  const int z_depth = std::max(depths.z, depths.x - most);
  WeightDraft w13 = layer.blank_w13();
  w13.fill_dense(random.of("w13"));
  w13.multiply(std::ldexp(1.0F, depths.x - z_depth));
  WeightDraft w2 = layer.blank_w2();
  w2.fill_dense(random.of("w2"));
  w2.multiply(std::ldexp(1.0F, std::min(2 * z_depth - depths.y, most)));
  Probe probe{ProbeKind::Floors,
              {layer.expert(w13, w2)},
              layer.static_scale(std::ldexp(4.0F, -depths.x)),
              layer.static_scale(std::ldexp(4.0F, -2 * z_depth))};
  for (auto& [name, tensor] : probe.experts[0]) {
    if (name.starts_with('b')) tensor = Tensor(tensor.dtype(), tensor.shape());
  }
  probe.tokens = {{std::vector<float>(layer.line().hidden)}};
  for (int64_t i = 0; i < layer.line().hidden; ++i)
    probe.tokens[0].x[i] = std::ldexp(random.heavy(i), -depths.x);
  return probe;
}

enum class Ranged : uint8_t { X, Up, Y };

// One value in each group is large, and the others become subnormal FP8 codes. Only there do scales that
// differ by a power of two give different values.
Probe range_probe(const ProbeLayer& layer, Ranged ranged) {
  constexpr float kTop = 256;
  const CaseLine& line = layer.line();
  const Random random = layer.random("range")[static_cast<int64_t>(ranged)];
  const auto share = [&](Ranged where, const Random& draws, int64_t i) {
    const bool small = where == ranged && i % kPinSpacing != 0;
    return spread_value(draws, i, small ? 5 : 1) * (small ? 0x1p-12F : 1);
  };
  const bool of_x = ranged == Ranged::X;
  WeightDraft w13 = layer.blank_w13();
  const int64_t gates = w13.rows() - line.intermediate;
  for (int64_t row = 0; row < gates; ++row) w13.select(row, 0, of_x ? 0.25F : kTop);
  for (int64_t i = 0; i < line.intermediate; ++i) {
    const int64_t col = (of_x ? i | 1 : i) % line.hidden;
    w13.select(gates + i, col, (ranged == Ranged::Y ? 1 : kTop) * share(Ranged::Up, random.of("up"), i));
  }
  WeightDraft w2 = layer.blank_w2();
  for (int64_t row = 0; row < line.hidden; ++row)
    w2.select(row, row % line.intermediate,
              ranged == Ranged::Y ? kTop * share(ranged, random.of("w2"), row) : 1);
  const float x_top = of_x ? 64 : 0.0625F;
  Probe probe{
      ProbeKind::Floors, {layer.expert(w13, w2)}, layer.static_scale(x_top), layer.static_scale(kTop)};
  for (int64_t token = 0; token < 8; ++token) {
    std::vector<float> x(line.hidden, x_top);
    for (int64_t i = 1; i < line.hidden; ++i) x[i] *= share(Ranged::X, random[token], i);
    probe.tokens.push_back({std::move(x)});
  }
  return probe;
}

}  // namespace

WeightDraft transparent_w2(const ProbeLayer& layer) {
  WeightDraft w2 = layer.blank_w2();
  for (int64_t row = 0; row < w2.rows(); ++row) w2.code(row, row % layer.line().intermediate) = 1;
  return w2;
}

Probe pair_probe(const ProbeLayer& layer, ProbeKind kind, std::span<const GateAndUp> pairs, float act_scale) {
  Probe probe{kind, {}, layer.static_scale(2), act_scale};
  const WeightDraft w2 = transparent_w2(layer);
  const int64_t width = layer.line().intermediate;
  for (int32_t expert = 0; expert < std::min(layer.line().experts, ceil_div(std::ssize(pairs), width));
       ++expert) {
    probe.experts.push_back(layer.expert(spelled_w13(layer, pairs, expert * width), w2));
    probe.tokens.push_back({ones_with_pins(layer), {{expert, 1}}});
  }
  return probe;
}

Probes sum_probes(const ProbeLayer& layer) {
  const Random random = layer.random("sum");
  std::vector<GateAndUp> pairs(layer.line().intermediate);
  for (int64_t i = 0; i < std::ssize(pairs); ++i) pairs[i] = {kLinearGate, random.sign(i) * 2 / kLinearGate};
  const WeightDraft w13 = spelled_w13(layer, pairs);
  WeightDraft w2 = layer.blank_w2();
  w2.fill_dense(random.of("w2"));
  Probe single{ProbeKind::Sum,
               {layer.expert(w13, w2)},
               layer.static_scale(2),
               layer.static_scale(2, tie_significand(layer))};
  w2.negate();
  single.experts.push_back(layer.expert(w13, w2));
  Probe several = single;
  const std::vector<float> x = ones_with_pins(layer);
  for (int64_t token = 0; token < 3; ++token) {
    single.tokens.push_back({x, {{0, random[token].gain(0) / 2}}});
    several.tokens.push_back({x, random_routes(layer, random[token])});
  }
  // Results that underflow keep their sign only if they are rounded after the sum's +0.
  if (layer.scheme().dtype == &kFp16 && layer.line().shared == SharedExpert::None) {
    several.tokens.push_back({x, random_routes(layer, random.of("underflow"))});
    for (ProbeRoute& route : several.tokens.back().routes) route.weight = 0x1p-24F;
  }
  for (const float excess : {0.0F, 0x1p-20F, 0x1p-7F})
    several.tokens.push_back({x, cancelling_routes(layer, random[std::ssize(several.tokens)], excess)});
  several.tokens.push_back({x, cancelling_by_expert(layer, random[-1])});
  return {single, several};
}

Probes tie_probes(const ProbeLayer& layer) {
  Probes probes{act_tie_probe(layer)};
  if (!layer.scheme().activations.scaled()) return probes;
  // A scale for the whole call is only one draw.
  const int64_t calls = layer.has_dynamic_tensor_scale() ? 6 : 1;
  for (int64_t call = 0; call < calls; ++call) {
    probes.push_back(x_tie_probe(layer, layer.random("x")[call], calls > 1 ? 1 : 16));
  }
  return probes;
}

Probes floor_probes(const ProbeLayer& layer) {
  constexpr std::array<Depths, 3> kForFp16{{{22, 0, 0}, {12, 6, 12}, {11, 11, 0}}};
  constexpr std::array<Depths, 3> kForBf16{{{23, 12, 12}, {37, 19, 0}, {0, 37, 37}}};
  Probes probes{range_probe(layer, Ranged::X), range_probe(layer, Ranged::Up), range_probe(layer, Ranged::Y)};
  for (const Depths& depths : layer.scheme().dtype == &kFp16 ? kForFp16 : kForBf16)
    probes.push_back(floor_probe(layer, depths));
  return probes;
}

Probes gemm1_probes(const ProbeLayer& layer, const Profile& profile) {
  constexpr float kTop = 512;
  constexpr float kGate = 16;
  const CaseLine& line = layer.line();
  Probes probes;
  for (const float level : kResidueLevels) {
    const Random random = layer.random("gemm1")[std::ssize(probes)];
    std::vector<float> x =
        mirrored_row(layer, random, cancelling_depth(layer, profile.gemm1, line.hidden), profile.x_quant);
    WeightDraft w13 = layer.blank_w13();
    w13.fill_cancelling(random.of("w13"), x, kTop, level,
                        [&](int64_t col) { return std::ssize(x) - 1 - col; });
    x.resize(line.hidden, 1);
    // A quantization of z must not lose u beside g.
    const float gate = profile.gemm1_quant ? std::max(kTop * level, 0x1p-4F) : kGate;
    for (int64_t row = 0; line.activation.gated && row < line.intermediate; ++row) w13.select(row, 0, gate);
    probes.push_back({ProbeKind::Gemm1,
                      {layer.expert(w13, transparent_w2(layer))},
                      layer.static_scale(1, random.gain(0) + 0.5F),
                      layer.static_scale(16 * gate * kTop * level),
                      {{x}}});
  }
  return probes;
}

Probes gemm2_probes(const ProbeLayer& layer, const Profile& profile) {
  const Random random = layer.random("gemm2");
  Probes probes;
  for (const float level : kResidueLevels)
    probes.push_back(gemm2_probe(layer, profile, random[std::ssize(probes)], kLinearGate, level));
  // An h that stays in fp32 can have all its bits.
  if (profile.act_quant == "none")
    probes.push_back(gemm2_probe(layer, profile, random[-1], 3, kResidueLevels[0]));
  return probes;
}

Probe dense_probe(const ProbeLayer& layer, const Random& random, int64_t count) {
  WeightDraft w13 = layer.blank_w13();
  w13.fill_dense(random.of("w13"));
  WeightDraft w2 = layer.blank_w2();
  w2.fill_dense(random.of("w2"));
  Probe probe{ProbeKind::Dense,
              {layer.expert(w13, w2)},
              layer.static_scale(8, random.gain(0) + 0.5F),
              layer.static_scale(32, random.gain(1) + 0.5F)};
  for (int64_t token = 0; token < count; ++token) {
    std::vector<float> x(layer.line().hidden);
    for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = random.of("x")[token].heavy(i);
    probe.tokens.push_back({std::move(x), random_routes(layer, random.of("routes")[token])});
  }
  return probe;
}

}  // namespace moecheck
