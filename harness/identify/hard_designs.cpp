// hard_probe() of designs.h. Unlike the other designs, these aim at no choice: each draw is another attempt.
#include <algorithm>
#include <cmath>

#include "harness/identify/designs.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

ProbeToken lone_token(std::vector<float> x, const Random& random) {
  return {std::move(x), {{0, random.gain(0) / 2}}};
}

// One expert of a generated case. The tokens are scaled by up to 2^`steepness`.
Probe generated_probe(const ProbeLayer& layer, Data data, int steepness, const HardDraw& draw) {
  CaseLine line = layer.line();
  line.data = data;
  line.tokens = draw.tokens;
  line.seed = draw.random.below(0, 1 << 30);
  line.token_seed = draw.batch;
  line.capacity = line.shared_intermediate = 0;
  line.shared = SharedExpert::None;
  const Problem problem = generate(line).problem;
  Probe probe{ProbeKind::Hard, {problem.experts->expert(0)}};
  if (line.static_scales) {
    probe.x_scale = std::ldexp(to_floats(problem.find("x_scale"))[0], steepness);
    probe.act_scale = std::ldexp(to_floats(problem.find("act_scale"))[0], steepness);
  }
  const Tensor x = problem.find("x");
  const float top = std::ldexp(largest_magnitude(to_floats(x[0])), steepness);
  for (int64_t token = 0; token < draw.tokens; ++token) {
    const Random random = draw.random[draw.batch][token];
    std::vector<float> row = to_floats(x[token]);
    const float gain = std::ldexp(1.0F, static_cast<int>(random.below(1, steepness + 1)));
    for (float& value : row) value *= gain;
    // A token must keep its scale in any company.
    if (layer.has_dynamic_tensor_scale()) {
      for (float& value : row) value = std::clamp(value, -top, top);
      row[0] = top;
    }
    probe.tokens.push_back(lone_token(std::move(row), random));
  }
  return probe;
}

// Inputs of a GEMM that are equal in pairs of columns. Flipping bits of the index keeps scale groups whole.
class PairedColumns {
 public:
  PairedColumns(const ProbeLayer& layer, const Random& random, int64_t depth, const std::string& quantizer)
      : flipped_(1 + random.below(0, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(depth))))),
        level_(std::ldexp(1.0F, -4 - static_cast<int>(random.below(1, 22)))),
        sizes_(depth) {
    constexpr int64_t kBlock = 32;
    const Quantization& activations = layer.scheme().activations;
    const bool wide = quantizer == "none" || !activations.scaled();
    // Near pairs cancel inside a piece or a part of a split, and far ones across them.
    flipped_ = std::max<int64_t>((flipped_ - 1) >> std::max<int64_t>(random.below(2, 8) - 4, 0), 1);
    const bool by_block = wide || (activations.blocked() && activations.block_cols <= kBlock);
    const int64_t block_binades = by_block ? 1 + random.below(3, 12) : 1;
    const int64_t binades = 1 + random.below(4, useful_binades(wide ? kBf16 : *activations.element));
    for (int64_t col = 0; col < depth; ++col) {
      const int64_t first = std::min(col, partner(col));
      const int64_t below =
          random.of("blocks").below(first / kBlock, block_binades) * (first < kBlock ? 0 : 1);
      sizes_[col] = std::ldexp(1.0F, -static_cast<int>(below + random.of("columns").below(first, binades)));
    }
    sizes_[0] = sizes_[std::min(partner(0), depth - 1)] = 1;
  }

  void fill(WeightDraft& weights, const Random& random, float top) const {
    weights.fill_cancelling(random, sizes_, top, level_, [this](int64_t col) { return partner(col); });
  }
  float level() const { return level_; }

  // The first column is 1, for the gate to read.
  void add_tokens(const ProbeLayer& layer, const HardDraw& draw, Probe& probe) const {
    for (int64_t token = 0; token < draw.tokens; ++token) {
      const Random random = draw.random[draw.batch][token];
      std::vector<float> x(layer.line().hidden);
      for (int64_t col = 0; col < std::ssize(sizes_); ++col) {
        const int64_t first = std::min(col, partner(col));
        x[col] = first == 0 ? 1 : sizes_[col] * spread_value(random.of("x"), first, 1);
      }
      probe.tokens.push_back(lone_token(std::move(x), random));
    }
  }

 private:
  int64_t partner(int64_t col) const { return col ^ flipped_; }

  int64_t flipped_;
  float level_;
  std::vector<float> sizes_;
};

Probe first_cancels(const ProbeLayer& layer, const Profile& profile, const HardDraw& draw) {
  constexpr float kTop = 512;
  const CaseLine& line = layer.line();
  const PairedColumns columns(layer, draw.random.of("pairs"), line.hidden, profile.x_quant);
  WeightDraft w13 = layer.blank_w13();
  columns.fill(w13, draw.random.of("w13"), kTop);
  // A quantization of z must not lose u beside g.
  const float gate = profile.gemm1_quant ? std::clamp(kTop * columns.level(), 0x1p-4F, 16.0F) : 16;
  for (int64_t row = 0; line.activation.gated && row < line.intermediate; ++row) w13.select(row, 0, gate);
  Probe probe{ProbeKind::Hard,
              {layer.expert(w13, transparent_w2(layer))},
              layer.static_scale(1, draw.random.gain(0) + 0.5F)};
  columns.add_tokens(layer, draw, probe);
  fit_act_scale(layer, profile, probe);
  return probe;
}

// h is a multiple of x.
Probe second_cancels(const ProbeLayer& layer, const Profile& profile, const HardDraw& draw) {
  const CaseLine& line = layer.line();
  const int64_t depth = std::min(line.hidden, line.intermediate);
  const PairedColumns columns(layer, draw.random.of("pairs"), depth, profile.act_quant);
  WeightDraft w13 = layer.blank_w13();
  const int64_t gates = w13.rows() - line.intermediate;
  for (int64_t row = 0; row < gates; ++row) w13.select(row, 0, 16);
  for (int64_t i = 0; i < depth; ++i) w13.select(gates + i, i, 4);
  WeightDraft w2 = layer.blank_w2();
  columns.fill(w2, draw.random.of("w2"), 4);
  Probe probe{ProbeKind::Hard, {layer.expert(w13, w2)}, layer.static_scale(1)};
  columns.add_tokens(layer, draw, probe);
  fit_act_scale(layer, profile, probe);
  return probe;
}

// Experts come in pairs with opposite results. Router weights are equal, nearly so, or of any size.
Probe routes_cancel(const ProbeLayer& layer, const HardDraw& draw) {
  Probe probe = dense_probe(layer, draw.random[draw.batch], draw.tokens);
  probe.kind = ProbeKind::Hard;
  probe.shared_expert = draw.random.one_in(0, 2);
  probe.experts.clear();
  for (int64_t pair = 0; pair < 2; ++pair) {
    WeightDraft w13 = layer.blank_w13();
    w13.fill_dense(draw.random.of("w13")[pair]);
    WeightDraft w2 = layer.blank_w2();
    w2.fill_dense(draw.random.of("w2")[pair]);
    probe.experts.push_back(layer.expert(w13, w2));
    w2.negate();
    probe.experts.push_back(layer.expert(w13, w2));
  }
  for (int64_t token = 0; token < draw.tokens; ++token) {
    const Random random = draw.random[draw.batch][token];
    const float common = random.one_in(0, 4) ? 1 : random.gain(1) / 2;
    for (ProbeRoute& route : probe.tokens[token].routes) {
      const float any = spread_value(random.of("size"), route.expert, 26);
      const std::array weights{common, common, common * (1 + any / 2), std::fabs(any), std::fabs(any)};
      route.weight = weights[random.of("kind").below(route.expert, weights.size())];
    }
  }
  return probe;
}

}  // namespace

void fit_act_scale(const ProbeLayer& layer, const Profile& profile, Probe& probe) {
  if (!layer.line().static_scales) return;
  const Tensor h =
      run_layer(layer.models(with_token(probe, 0)).front(), profile, {.stages = {"act"}}).at("act");
  const float top = largest_magnitude(to_floats(h));
  probe.act_scale = layer.static_scale(std::clamp(top, 0x1p-20F, 0x1p14F), 1.3F);
}

Probe hard_probe(const ProbeLayer& layer, const Profile& profile, HardData kind, const HardDraw& draw) {
  switch (kind) {
    case HardData::Dense:
      return generated_probe(layer, Data::Dense, 0, draw);
    case HardData::Steep:
      return generated_probe(layer, Data::Dense, 2, draw);
    case HardData::Means:
      return generated_probe(layer, Data::Means, 0, draw);
    case HardData::Wide:
      return generated_probe(layer, Data::Wide, 0, draw);
    case HardData::Tiny:
      return generated_probe(layer, Data::Tiny, 0, draw);
    case HardData::FirstCancels:
      return first_cancels(layer, profile, draw);
    case HardData::SecondCancels:
      return second_cancels(layer, profile, draw);
    case HardData::RoutesCancel:
      break;
  }
  return routes_cancel(layer, draw);
}

}  // namespace moecheck
