#include "reference/layer/sharding.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "cases/generate/case_line.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/partial_blocks.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;

Problem layer(const std::string& keys) { return generate(parse_case_line(keys)).problem; }

// Unrounded, and with h unquantized where its scale would depend on the rank's share.
std::vector<float> output(const Problem& problem) {
  const Quantization activations = layer_spec(problem).scheme.activations;
  Profile profile{.round = {}};
  if (activations.scaled() && (!activations.blocked() || activations.global_per_row))
    profile.act_quant = "none";
  return to_floats(run_layer(problem, profile).at("out"));
}

int pick(int count) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, count)); }
std::string pick(const std::vector<std::string>& words) {
  return " " + words[pick(static_cast<int>(words.size()))];
}

RC_GTEST_PROP(Sharding, RanksSumToTheWholeLayer, ()) {
  const std::string scheme = pick(scheme_names()).substr(1);
  std::string keys = "experts=5 top_k=2 tokens=3 hidden=128 intermediate=256 scheme=" + scheme;
  keys += pick({"", "gated=false activation=relu2"});
  keys += pick({"", "expert_bias=true"});
  keys += pick({"", "shared=separate shared_intermediate=512", "shared=gated", "shared=fused"});
  keys += pick({"", "route=logits", "weight_on=gemm1", keys.ends_with("fused") ? "" : "zero_experts=3"});
  if (scheme == "int4_a16") keys += pick({"", "zero_points=true group_size=32"});
  keys += " seed=" + std::to_string(pick(1000));
  const int64_t tp = 1 + pick(2);
  const int64_t ep = 1 + pick(3);
  const auto placement = static_cast<Placement>(pick(2));
  RC_LOG() << keys;

  const Problem whole = layer(keys);
  const std::vector<float> expected = output(whole);
  std::vector<double> sum(expected.size());
  double largest = 0;
  for (int64_t rank = 0; rank < tp * ep; ++rank) {
    const std::vector<float> part = output(shard_layer(whole, {tp, rank % tp}, {ep, rank / tp}, placement));
    for (size_t i = 0; i < sum.size(); ++i) {
      sum[i] += part[i];
      largest = std::max<double>(largest, std::abs(part[i]));
    }
  }
  double difference = 0;
  for (size_t i = 0; i < sum.size(); ++i) difference = std::max(difference, std::abs(sum[i] - expected[i]));
  RC_ASSERT(largest > 0.0);
  RC_ASSERT(difference <= largest * 0x1p-19);  // a few fp32 roundings on each rank
}

TEST(Sharding, TheFirstRanksTakeTheSpareExperts) {
  EXPECT_THAT(to_integers(make_expert_map(5, {2, 0}, Placement::Linear)), ElementsAre(0, 1, 2, -1, -1));
  EXPECT_THAT(to_integers(make_expert_map(5, {2, 1}, Placement::Linear)), ElementsAre(-1, -1, -1, 0, 1));
  EXPECT_THAT(to_integers(make_expert_map(5, {2, 1}, Placement::RoundRobin)), ElementsAre(-1, 0, -1, 1, -1));
}

TEST(Sharding, GateAndUpAreCutApartAndPaddingFallsOnTheLastRank) {
  const Tensor rows =
      Tensor::from_values<uint8_t>(DType::U8, {12}, {1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15, 16});
  EXPECT_THAT(to_integers(cut_channels(rows, equal_cut(6, {2, 1}), {.runs = 2})),
              ElementsAre(4, 5, 6, 14, 15, 16));
  EXPECT_THAT(to_integers(cut_channels(rows, equal_cut(6, {2, 1}, 4), {.runs = 2})),
              ElementsAre(5, 6, 0, 0, 15, 16, 0, 0));
  EXPECT_THAT(to_integers(cut_channels(rows, whole_group_cut(6, {2, 1}, 2), {.entries = 2})),
              ElementsAre(13, 14, 15, 16));
}

TEST(Sharding, PartialBlocksKeepTheLayerInBothWays) {
  const Problem whole = layer("fp8_block experts=2 tokens=3 hidden=128 intermediate=384 shared=separate");
  const auto unquantized = [](const Problem& problem) {
    return to_floats(run_layer(problem, {.round = {}, .x_quant = "none", .act_quant = "none"}).at("out"));
  };
  const std::vector<float> expected = unquantized(whole);
  for (const auto& [way, width, block] :
       {std::tuple(PartialBlocks::Refine, 192, 64), {PartialBlocks::Pad, 256, 128}}) {
    std::vector<float> sum(expected.size());
    for (const int64_t rank : {0, 1}) {
      const Problem part = shard_layer(with_whole_blocks(whole, 2, way), {2, rank}, {});
      EXPECT_EQ(layer_spec(part).intermediate, width);
      EXPECT_EQ(layer_spec(part).scheme.group_size(), block);
      std::ranges::transform(sum, unquantized(part), sum.begin(), std::plus());
    }
    EXPECT_THAT(sum, ::testing::Pointwise(::testing::FloatNear(1e-5F), expected));
  }
}

TEST(Sharding, PartialBlocksGoAsInVllmUnlessTheLineSays) {
  EXPECT_THAT(to_string(parse_case_line("qwen3-235b-a22b fp8_block tp=8")),
              ::testing::HasSubstr("partial_blocks=refine"));
  EXPECT_THAT(to_string(parse_case_line("fp8_block intermediate=384 tp=8")),
              ::testing::HasSubstr("partial_blocks=pad"));
  EXPECT_THAT(to_string(parse_case_line("qwen3-235b-a22b fp8_block tp=4")),
              Not(::testing::HasSubstr("partial_blocks")));
}

TEST(Sharding, RefusesImpossibleRanks) {
  const Problem whole = layer("scheme=fp8_block experts=4 hidden=128 intermediate=768");
  EXPECT_REFUSED(shard_layer(whole, {4, 0}, {}), "splits a scale block of 128");
  EXPECT_REFUSED(shard_layer(whole, {5, 0}, {}), "use a tp_size of 1, 2, 3, 6");
  EXPECT_REFUSED(shard_layer(whole, {2, 2}, {}), "tp_rank 2");
  EXPECT_REFUSED(shard_layer(whole, {}, {5, 0}), "must not exceed the 4 experts");
  EXPECT_REFUSED(shard_layer(shard_layer(whole, {2, 0}, {}), {}, {2, 0}), "already one rank's part");
}

}  // namespace
}  // namespace moecheck
