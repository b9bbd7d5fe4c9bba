#include "cases/generate/routing_data.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cases/generate/dense.h"
#include "cases/generate/margins.h"
#include "cases/generate/probes.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr int kMostRedraws = 16;

// How likely each expert is to be chosen.
class Popularity {
 public:
  explicit Popularity(const CaseLine& line) : line_(line), by_rank_(line.routable_experts()) {
    std::iota(by_rank_.begin(), by_rank_.end(), 0);
    const Random random = token_stream(line).of("popularity");
    for (int64_t i = 1; i < line.routable_experts(); ++i)
      std::swap(by_rank_[i], by_rank_[random.below(i, i + 1)]);
    if (line.load == Load::Last) std::ranges::sort(by_rank_, std::greater());
    if (line.load == Load::OneRank) {
      const Tensor map = make_expert_map(line.experts, {line.ranks, line.ranks - 1}, line.placement);
      std::ranges::stable_partition(
          by_rank_, [&](int32_t id) { return id < line.experts && map.values<int32_t>()[id] >= 0; });
    }
  }

  // top_k different experts, in random order. With `grouped`, they lie in no more groups than the router
  // keeps.
  std::vector<int32_t> choose(Random random, bool grouped) const {
    const Router& router = line_.router;
    const int64_t group_size = grouped ? line_.routable_experts() / router.n_group : line_.routable_experts();
    std::vector<int32_t> chosen;
    std::vector<int64_t> groups;
    for (int64_t slot = 0; slot < router.top_k; ++slot) {
      for (int64_t rank = draw_rank(random, slot);; rank = (rank + 1) % line_.routable_experts()) {
        const int32_t id = by_rank_[rank];
        const bool new_group = std::ranges::find(groups, id / group_size) == groups.end();
        if (new_group && std::ssize(groups) == (grouped ? router.topk_group : 1)) {
          // A fresh draw, so that the neighbours of dropped groups are not favoured.
          if (line_.load == Load::Uniform) rank = (random = random[rank]).below(0, line_.routable_experts());
          continue;
        }
        if (std::ranges::find(chosen, id) != chosen.end()) continue;
        if (new_group) groups.push_back(id / group_size);
        chosen.push_back(id);
        break;
      }
    }
    const Random order = random.of("order");
    for (int64_t i = 1; i < std::ssize(chosen); ++i) std::swap(chosen[i], chosen[order.below(i, i + 1)]);
    return chosen;
  }

 private:
  int64_t draw_rank(Random random, int64_t slot) const {
    const int64_t experts = line_.routable_experts();
    switch (line_.load) {
      case Load::Zipf: {  // each octave of ranks is as likely as the next
        const int64_t octave = int64_t{1}
                               << random.below(2 * slot, std::bit_width(static_cast<uint64_t>(experts)));
        return (octave - 1 + random.below(2 * slot + 1, octave)) % experts;
      }
      case Load::One:
        return 0;
      case Load::OneRank:  // with room to pass over those already chosen
        return random.below(slot, line_.experts / line_.ranks - slot);
      case Load::Empty:
      case Load::Last:
        return random.below(slot, ceil_div(experts, 4));
      default:
        return random.below(slot, experts);
    }
  }

  const CaseLine& line_;
  std::vector<int32_t> by_rank_;
};

// For `lattice_rounding` they lie so far apart that the sum over routes outgrows the dtype.
float lattice_weight(const CaseLine& line, Random sizes, int64_t slot) {
  if (line.data != Data::LatticeRounding) return sizes.one_in(slot, 2) ? 1 : 0.5F;
  const int64_t depth =
      sizes.one_in(slot, 2) ? 0 : line.scheme.dtype->mantissa_bits - sizes.of("depth").below(slot, 3);
  return 1 / static_cast<float>(1 << depth);
}

void add_given_routing(const CaseLine& line, Problem& problem) {
  const int64_t slots = line.top_k();
  const Popularity popularity(line);
  const Random stream = token_stream(line).of("routing");
  std::vector<int64_t> ids(line.tokens * slots);
  std::vector<float> weights(ids.size());
  for (int64_t token = 0; token < line.tokens; ++token) {
    const std::vector<int32_t> chosen = popularity.choose(stream[token], false);
    const Random sizes = stream[token].of("weights");
    const Random changes = stream[token].of("changes");
    for (int64_t slot = 0; slot < slots; ++slot) {
      int64_t id = chosen[slot];
      if (line.load == Load::Repeated && changes.one_in(slot, 2)) id = chosen[0];
      // Libraries mark a slot without an expert by -1, or by the number of experts.
      if (line.load == Load::NoExpert && (token % 8 == 3 || changes.one_in(slot, 4))) {
        id = token % 4 == 2 && line.shared != SharedExpert::Fused ? line.routable_experts() : -1;
      }
      ids[token * slots + slot] = token < line.tokens - line.nan_rows ? id : -1;
      const float lattice = lattice_weight(line, sizes, slot);
      const float dense = (0.25F + 1.25F * sizes.uniform(slot)) / static_cast<float>(slots);
      weights[token * slots + slot] = is_lattice(line.data) ? lattice : dense;
      if (is_probe(line.data)) weights[token * slots + slot] = probe_router_weight(line, sizes, slot);
    }
  }
  const Shape shape{line.tokens, slots};
  problem.inputs["topk_ids"] =
      line.int64_ids ? Tensor::from_values(DType::I64, shape, ids)
                     : Tensor::from_values(DType::I32, shape, std::vector<int32_t>(ids.begin(), ids.end()));
  problem.inputs["topk_weights"] = f32_tensor(shape, weights);
}

// Large enough to change some choices, and small enough to leave the load even.
std::vector<float> selection_bias(const CaseLine& line) {
  if (line.bias == BiasData::None) return {};
  const float per_expert = 1 / static_cast<float>(line.routable_experts());
  float size = std::min(0.25F, (line.router.score == Score::Softmax ? 1.0F : 4.0F) * per_expert);
  if (is_lattice(line.data)) size = exact_logits(line.router)->low_score / 8;
  float centre = 0;
  if (line.bias == BiasData::Negative) centre = line.router.score == Score::SqrtSoftplus ? -3 : -1.25F;
  if (line.bias == BiasData::Offset) {  // a band that bf16 rounds to one value
    centre = 12;
    size = 0.03F;
  }
  const Random random = weight_stream(line).of("bias");
  std::vector<float> bias(line.routable_experts());
  for (int64_t id = 0; id < line.routable_experts(); ++id)
    bias[id] = centre + size * (2 * random.uniform(id) - 1);
  return bias;
}

// The scales are rounded to the layer's dtype, as a checkpoint holds them.
std::vector<float> expert_scales(const CaseLine& line) {
  const Random random = weight_stream(line).of("expert_scale");
  std::vector<float> scales(line.routable_experts());
  for (int64_t id = 0; id < std::ssize(scales); ++id)
    scales[id] = round_to(*line.scheme.dtype, random.gain(id));
  return scales;
}

// Returns each token's experts.
std::vector<int32_t> add_hash_routing(const CaseLine& line, Problem& problem) {
  CaseLine table_line = line;
  table_line.token_seed = 0;  // the table is a weight
  const Popularity popularity(table_line);
  std::vector<int32_t> table;
  for (int64_t word = 0; word < line.vocabulary; ++word) {
    const std::vector<int32_t> ids = popularity.choose(weight_stream(line).of("tid2eid")[word], false);
    table.insert(table.end(), ids.begin(), ids.end());
  }
  std::vector<int64_t> words(line.tokens);
  std::vector<int32_t> chosen;
  for (int64_t token = 0; token < line.tokens; ++token) {
    words[token] = token_stream(line).of("input_ids").below(token, line.vocabulary);
    std::copy_n(table.begin() + words[token] * line.top_k(), line.top_k(), std::back_inserter(chosen));
  }
  problem.weights["tid2eid"] = Tensor::from_values(DType::I32, {line.vocabulary, line.top_k()}, table);
  problem.inputs["input_ids"] = Tensor::from_values(DType::I64, {line.tokens}, words);
  return chosen;
}

float draw_logit(LogitData data, Random random, int64_t id) {
  switch (data) {
    case LogitData::Ties:
      return static_cast<float>(random.below(id, 4) - 1);
    case LogitData::Negative:
      return random.normal(id) - 17;
    case LogitData::Underflow:  // a sigmoid is exactly 0 in fp32
      return -110 - 16 * random.uniform(id);
    default:
      return random.normal(id);
  }
}

void add_logits(const CaseLine& line, const Margins& margins, std::span<const int32_t> hashed,
                Problem& problem) {
  const Popularity popularity(line);
  const Random stream = token_stream(line).of("routing");
  const std::optional<ExactLogits> exact = is_lattice(line.data) ? exact_logits(line.router) : std::nullopt;
  std::vector<float> logits(line.tokens * line.routable_experts());
  parallel_for(line.tokens, [&](int64_t token) {
    const std::span<float> row =
        std::span(logits).subspan(token * line.routable_experts(), line.routable_experts());
    std::vector<int32_t> chosen;
    if (!hashed.empty()) {
      chosen.assign(hashed.begin() + token * line.top_k(), hashed.begin() + (token + 1) * line.top_k());
    } else if (exact || line.load != Load::Uniform) {
      chosen = popularity.choose(stream[token], line.router.n_group > 1);
    }
    if (exact) {
      std::ranges::fill(row, exact->unchosen);
      for (int64_t i = 0; i < std::ssize(chosen); ++i)
        row[chosen[i]] = i < exact->high_count ? exact->high : exact->low;
      return;
    }
    const Random random = stream[token].of("logits");
    for (int64_t id = 0; id < line.routable_experts(); ++id) row[id] = draw_logit(line.logits, random, id);
    if (line.load != Load::Uniform) {
      for (float& logit : row) logit -= 7;
      for (const int32_t id : chosen) row[id] += 8;
    }
    if (line.logits == LogitData::Separated || line.logits == LogitData::Negative) margins.separate(row);
  });
  problem.inputs["logits"] =
      encode_all(*line.router.logits_dtype, {line.tokens, line.routable_experts()}, logits);
}

void add_router_gemm(const CaseLine& line, const Margins& margins, Problem& problem) {
  const Random random = weight_stream(line).of("router");
  std::vector<float> values(line.routable_experts() * line.hidden);
  const float size = 1 / std::sqrt(static_cast<float>(line.hidden));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = size * random.normal(i);
  problem.weights["router_weight"] =
      encode_all(*line.scheme.dtype, {line.routable_experts(), line.hidden}, values);
  if (line.router_bias) {
    values.resize(line.routable_experts());
    for (int64_t id = 0; id < line.routable_experts(); ++id)
      values[id] = 0.25F * random.of("bias").normal(id);
    problem.weights["router_bias"] = f32_tensor({line.routable_experts()}, values);
  }

  std::vector<int64_t> draws(line.tokens);
  std::vector<int64_t> unclear = count_up(line.tokens);
  for (int redraw = 0;; ++redraw) {
    problem.inputs["x"] = dense_tokens(line, draws);
    if (redraw == kMostRedraws || unclear.empty()) return;
    const Problem part{.inputs = {{"x", problem.inputs["x"].gather(unclear)}}, .weights = problem.weights};
    const Tensor logits = router_logits(line.router, part);
    std::vector<int64_t> still_unclear;
    for (int64_t i = 0; i < std::ssize(unclear); ++i) {
      if (!margins.clear(logits[i].values<float>())) still_unclear.push_back(unclear[i]);
    }
    if (still_unclear.empty()) return;
    unclear = std::move(still_unclear);
    for (const int64_t token : unclear) ++draws[token];
  }
}

}  // namespace

void add_routing(const CaseLine& line, Problem& problem) {
  if (line.route == RouteFrom::Given) return add_given_routing(line, problem);
  const std::vector<float> bias = selection_bias(line);
  if (!bias.empty()) problem.weights["bias"] = f32_tensor({line.routable_experts()}, bias);
  if (line.expert_scale)
    problem.weights["expert_scale"] = f32_tensor({line.routable_experts()}, expert_scales(line));
  const std::vector<int32_t> hashed =
      line.vocabulary > 0 ? add_hash_routing(line, problem) : std::vector<int32_t>();
  const Margins margins(line, bias);
  if (line.route == RouteFrom::Router) return add_router_gemm(line, margins, problem);
  add_logits(line, margins, hashed, problem);
}

std::optional<ExactLogits> exact_logits(const Router& router) {
  const auto slots = static_cast<uint64_t>(router.top_k);
  const bool sums_to_one = router.post == Normalization::Sum || router.post == Normalization::Softmax;
  if ((sums_to_one && router.eps > 0x1p-30F) || router.score == Score::SparseMixer) return {};
  ExactLogits logits;
  if (router.score == Score::Softmax || router.post == Normalization::Softmax) {
    // Equal logits share the weight evenly.
    if (!std::has_single_bit(slots) || router.post == Normalization::Sigmoid) return {};
    const float share = 1 / static_cast<float>(slots);
    logits = {.high = 1, .low = 1, .unchosen = -31, .low_score = std::min(share, 0.5F)};
    logits.weights = {share * router.scale};
    return logits;
  }
  // Two scores, the one twice the other.
  float high_score = 1;
  if (router.score == Score::SqrtSoftplus) {
    logits = {.high = 256, .low = 64, .unchosen = -32};
    high_score = 16;
  } else if (router.score == Score::Sigmoid || router.post == Normalization::Sigmoid) {
    logits = {.high = 32, .low = 0, .unchosen = -32};
  } else {
    logits = {.high = 1, .low = 0.5F, .unchosen = -32};
  }
  if (router.score != Score::None && router.post == Normalization::Sigmoid) return {};
  logits.low_score = high_score / 2;
  logits.high_count = static_cast<int64_t>(sums_to_one ? std::bit_ceil(slots) - slots : (slots + 1) / 2);
  const float low =
      (sums_to_one ? 1 / static_cast<float>(std::bit_ceil(slots)) : logits.low_score) * router.scale;
  if (logits.high_count < router.top_k) logits.weights.push_back(low);
  if (logits.high_count > 0) logits.weights.push_back(2 * low);
  return logits;
}

}  // namespace moecheck
