#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "cases/generate/case_line.h"
#include "cases/generate/probes.h"
#include "cases/generate/random.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/ops/ops.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

Case make(const std::string& text) { return generate(parse_case_line(text)); }

uint64_t hash_of(const Case& generated) {
  Random hash(0);
  for (const auto& [name, tensor] : all_tensors(generated.problem)) {
    const std::span<const std::byte> bytes = tensor.bytes();
    hash = hash.of(name)
               .of(to_string(tensor.shape()))
               .of({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  for (const Params params = to_params(generated.problem); const auto& [key, value] : params.entries())
    hash = hash.of(key).of(to_string(value));
  return hash.bits(0);
}

double mean_square(std::span<const float> values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
         static_cast<double>(values.size());
}

std::vector<int64_t> expert_loads(const std::string& text) {
  const Problem problem = make(text).problem;
  const LayerSpec& spec = layer_spec(problem);
  std::vector<int64_t> loads(spec.experts);
  for (const int64_t id : to_integers(layer_routing(spec, problem).ids)) {
    if (id >= 0 && id < spec.experts) ++loads[id];
  }
  return loads;
}

std::vector<std::multiset<int64_t>> chosen_sets(const Router& router, const Tensor& logits,
                                                const Problem& problem) {
  const Tensor ids = route(router, logits, problem).ids;
  std::vector<std::multiset<int64_t>> sets;
  for (int64_t token = 0; token < ids.dim(0); ++token) {
    const std::vector<int64_t> row = to_integers(ids[token]);
    sets.emplace_back(row.begin(), row.end());
  }
  return sets;
}

// A line with v=1 is a promise. If this fails, leave the hashes alone: put the change under a new version.
TEST(Generate, VersionOneKeepsItsBytes) {
  const std::vector<std::pair<std::string, uint64_t>> pinned{
      {"bf16", 0x9123EE570B2F696C},
      {"fp16 data=wide expert_bias=true load=zipf", 0x5DF22750837F1EF4},
      {"fp8_tensor split_scales=true shared=gated data=outliers", 0x96694694AD887964},
      {"deepseek-v3 experts=32 hidden=256 intermediate=256 tp=2 tp_rank=1 route=logits", 0x275D9097BF3329EB},
      {"gpt-oss-20b experts=8 hidden=96 intermediate=64 route=router", 0x15D82F8A765A5FA5},
      {"nvfp4 data=tiny seed=5 token_seed=2", 0xD15C3EF69285DC09},
      {"int4_a16 zero_points=true data=normal w13_std=0.1", 0xC727D4EB0B9E52A2},
      {"fp8_block data=lattice routing=kimi-k2 routing.scale=2 top_k=3", 0x4084B1FD95B2915F},
      {"mxfp4 data=lattice_mirror", 0x29CD190AB8A8FCE6},
      {"int8 data=lattice_codes", 0xECCA916A44668DA4},
      {"op=route routing=deepseek-v4-hash experts=32", 0x18FE08133B970D41},
      {"op=quantize mxfp8 data=ties", 0xFA0DA9339F19E636},
      {"op=gemm fp8_channel_fnuz data=cancelling", 0x59B4ECAE362CF840},
      {"op=activation activation=situ", 0x101BB1B7AD948DEF},
  };
  const int threads = thread_count();
  for (const int count : {1, 3}) {
    set_thread_count(count);
    for (const auto& [text, hash] : pinned) {
      EXPECT_EQ(fmt::format("{:016X}", hash_of(make(text + " v=1"))), fmt::format("{:016X}", hash)) << text;
    }
  }
  set_thread_count(threads);
}

TEST(Generate, TokensAndRoutingLeaveTheWeightsAlone) {
  for (const std::string base : {"nvfp4 shared=gated ", "fp8_block data=lattice "}) {
    const Case first = make(base);
    const Case second = make(base + "tokens=5 token_seed=3 load=zipf ids=int64");
    EXPECT_EQ(first.weights_id, second.weights_id);
    EXPECT_EQ(first.problem.weights, second.problem.weights);
    EXPECT_EQ(stack_experts(*first.problem.experts), stack_experts(*second.problem.experts));
    EXPECT_NE(first.problem.find("x")[0], second.problem.find("x")[0]);
    EXPECT_NE(first.weights_id, make(base + "seed=1").weights_id);
  }
  EXPECT_EQ(make("bf16").weights_id, make("bf16 route=logits").weights_id);
  EXPECT_NE(make("bf16 route=logits bias=small").weights_id,
            make("bf16 route=logits bias=offset").weights_id);
}

TEST(Generate, ALayoutLeavesOutItsModelsSharedExpert) {
  const std::string keys = "op=layout fp8_block experts=2 hidden=128 intermediate=128";
  EXPECT_TRUE(all_tensors(make(keys + " deepseek-v3").problem) == all_tensors(make(keys).problem));
}

TEST(Generate, ARankIsAPartOfTheWholeLayer) {
  for (const std::string& scheme : scheme_names()) {
    for (const char* data : {"dense", "wide", "lattice", "lattice_mirror"}) {
      const int64_t width = find_scheme(scheme).weights.blocked() ? 384 : 150;
      const std::string whole = fmt::format(
          "{} experts=3 hidden=128 intermediate={} tokens=2 expert_bias=true shared=fused data={} "
          "zero_points={}",
          scheme, width, data, scheme == "int4_a16");
      const Problem cut = shard_layer(make(whole).problem, {3, 1}, {2, 1}, Placement::RoundRobin);
      const Problem rank = make(whole + " tp=3 tp_rank=1 ep=2 ep_rank=1 placement=round_robin").problem;
      EXPECT_EQ(to_params(rank), to_params(cut)) << whole;
      EXPECT_TRUE(all_tensors(rank) == all_tensors(cut)) << whole;
    }
  }
}

TEST(Generate, EveryKindOfDataGivesOutputsThatFp16Holds) {
  for (const char* scheme : {"fp16", "fp8_tensor", "fp8_block", "mxfp4", "nvfp4", "int8", "int4_a16"}) {
    for (const std::string_view data : kDataNames.names) {
      if (data == "cancelling" || data == "exhaustive" || data.starts_with("probe")) continue;
      const std::string text =
          fmt::format("{} dtype=fp16 experts=4 hidden=384 tokens=6 data={}", scheme, data);
      const double size = std::sqrt(mean_square(to_floats(run_layer(make(text).problem, {}).at("out"))));
      EXPECT_TRUE(size > 0.01 && size < 10000) << text << " has an RMS of " << size;
    }
  }
}

TEST(Generate, ProbesGiveOutputsThatFp16Holds) {
  for (const char* scheme :
       {"fp16", "fp8_tensor scales=static", "fp8_block", "mxfp4", "nvfp4", "int8", "int4_a16"}) {
    for (auto data = static_cast<int>(Data::ProbePlain); data <= static_cast<int>(Data::ProbeSum); ++data) {
      const CaseLine line =
          standard_probe(parse_case_line(std::string(scheme) + " dtype=fp16"), static_cast<Data>(data));
      if (probe_obstacle(line)) continue;
      const std::vector<float> out = to_floats(run_layer(generate(line).problem, {}).at("out"));
      EXPECT_GT(std::ranges::count_if(out, [](float value) { return std::isfinite(value); }),
                std::ssize(out) * 9 / 10)
          << to_string(line);
      EXPECT_LT(std::ranges::count(out, 0.0F), std::ssize(out) / 2) << to_string(line);
    }
  }
}

TEST(Generate, NegativeScalesAreTheSameOnEveryRank) {
  const std::string line = "int4_a16 group_size=32 negative_scales=true intermediate=256";
  const Problem whole = make(line).problem;
  const std::vector<float> scales = to_floats(whole.experts->expert(1).at("w2_scale"));
  EXPECT_NEAR(std::ranges::count_if(scales, [](float scale) { return scale < 0; }), 0.5 * std::ssize(scales),
              100);
  EXPECT_TRUE(shard_layer(whole, {2, 1}, {}, Placement::Linear).experts->expert(1) ==
              make(line + " tp=2 tp_rank=1").problem.experts->expert(1));
}

TEST(Generate, DenseWeightsHaveNoMeanAndDifferInSize) {
  for (const std::string& scheme : scheme_names()) {
    const Problem problem = make(scheme + " hidden=1024").problem;
    std::vector<double> sizes;
    for (int64_t id = 0; id < 4; ++id) {
      const std::vector<float> values =
          to_floats(dequantize(load_expert(layer_spec(problem), problem, id).w13));
      sizes.push_back(std::sqrt(mean_square(values)));
      const double mean =
          std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
      EXPECT_LT(std::fabs(mean), 0.02 * sizes.back()) << scheme;
    }
    EXPECT_GT(std::ranges::max(sizes), 1.1 * std::ranges::min(sizes)) << scheme;
  }
}

TEST(Generate, NormalDataHasTheDeviationsAskedFor) {
  for (const char* scheme : {"bf16", "fp16", "fp8_block", "mxfp8", "nvfp4", "int8"}) {
    const Problem problem =
        make(fmt::format("{} data=normal x_std=2 w13_std=0.1 w2_std=0.01", scheme)).problem;
    const Expert expert = load_expert(layer_spec(problem), problem, 0);
    EXPECT_NEAR(std::sqrt(mean_square(to_floats(problem.find("x")))), 2, 0.1) << scheme;
    EXPECT_NEAR(std::sqrt(mean_square(to_floats(dequantize(expert.w13)))), 0.1, 0.005) << scheme;
    EXPECT_NEAR(std::sqrt(mean_square(to_floats(dequantize(expert.w2)))), 0.01, 0.0005) << scheme;
  }
}

TEST(Generate, PreActivationsReachPastTheClamp) {
  const std::vector<float> z =
      to_floats(run_layer(make("fp8_block limit=10").problem, {}, {.stages = {"gemm1"}}).at("gemm1"));
  const int64_t past = std::ranges::count_if(z, [](float value) { return std::fabs(value) > 10; });
  EXPECT_GT(past, std::ssize(z) / 50);
  EXPECT_LT(past, std::ssize(z) / 2);
}

TEST(Generate, DividingAndMultiplyingGiveTheSameCodes) {
  const auto differ = [](const std::string& text, const char* dividing, const char* multiplying) {
    const CaseLine line = parse_case_line(text + " hidden=2048 tokens=64");
    const Tensor x = generate(line).problem.find("x");
    return quantize(x, line.scheme.activations, dividing).codes !=
           quantize(x, line.scheme.activations, multiplying).codes;
  };
  EXPECT_FALSE(differ("fp8_block", "vllm_group", "aiter_group"));
  EXPECT_FALSE(differ("fp8_channel dtype=fp16", "vllm_token", "vllm_native_token"));
  EXPECT_FALSE(differ("int8", "vllm_cuda", "vllm_triton"));
  EXPECT_TRUE(differ("op=quantize fp8_block", "vllm_group", "aiter_group"));
  EXPECT_TRUE(differ("op=quantize int8 data=ties", "vllm_cuda", "vllm_triton"));
  EXPECT_TRUE(differ("op=quantize mxfp4 data=ties", "even", "even_ties_away"));
}

TEST(Generate, ChoicesOfExpertsSurviveCastsToBf16) {
  for (const char* text :
       {"qwen3-30b-a3b", "deepseek-v3", "deepseek-v4-pro", "gpt-oss-120b", "deepseek-v3 bias=negative",
        "routing=deepseek-v2 experts=64", "qwen3-30b-a3b hidden=128 route=router"}) {
    const CaseLine line = parse_case_line(fmt::format("op=route {} tokens=200", text));
    const Problem problem = generate(line).problem;
    const Tensor logits = router_logits(line.router, problem);
    std::vector<float> cast = to_floats(logits);
    round_all(kBf16, cast);
    Router narrow = line.router;
    narrow.score_dtype = narrow.bias_dtype = &kBf16;
    EXPECT_TRUE(chosen_sets(line.router, logits, problem) ==
                chosen_sets(narrow, f32_tensor(logits.shape(), cast), problem))
        << text;
  }
}

TEST(Generate, HardBiasesTellCarelessRoutersApart) {
  const auto changes_choice = [](const std::string& keys, const auto& spoil) {
    const CaseLine line =
        parse_case_line("op=route routing=deepseek-v3 routing.mask=-inf experts=64 " + keys);
    const Problem problem = generate(line).problem;
    Router careless = line.router;
    spoil(careless);
    return chosen_sets(line.router, problem.find("logits"), problem) !=
           chosen_sets(careless, problem.find("logits"), problem);
  };
  EXPECT_TRUE(changes_choice("bias=offset", [](Router& router) { router.bias_dtype = &kBf16; }));
  EXPECT_TRUE(changes_choice("bias=negative", [](Router& router) { router.mask = GroupMask::Zero; }));
  EXPECT_TRUE(changes_choice("bias=small", [](Router& router) { router.group_score = GroupScore::Max; }));
}

TEST(Generate, LoadsAreAsNamed) {
  for (const std::string route : {"route=given", "route=logits", "route=logits data=lattice"}) {
    const std::string base = "bf16 experts=16 hidden=16 intermediate=16 tokens=800 " + route;
    const std::vector<int64_t> uniform = expert_loads(base);
    EXPECT_GT(std::ranges::min(uniform), 60) << route;
    EXPECT_LT(std::ranges::max(uniform), 140) << route;
    EXPECT_GT(std::ranges::max(expert_loads(base + " load=zipf")), 250) << route;
    EXPECT_EQ(std::ranges::count(expert_loads(base + " load=one"), 800), 2) << route;
    EXPECT_GE(std::ranges::count(expert_loads(base + " load=empty"), 0), 10) << route;
    const std::vector<int64_t> last = expert_loads(base + " load=last");
    EXPECT_EQ(std::accumulate(last.begin(), last.begin() + 8, int64_t{0}), 0) << route;
  }
  EXPECT_THAT(to_integers(make("bf16 load=no_expert tokens=40").problem.find("topk_ids")),
              ::testing::IsSupersetOf({-1, 8}));
}

TEST(Generate, OnlyPaddingRowsAreNotFinite) {
  const Problem problem = make("bf16 route=logits tokens=6 nan_rows=3").problem;
  for (const char* name : {"x", "logits"}) {
    for (int64_t token = 0; token < 6; ++token) {
      const bool finite = std::ranges::all_of(to_floats(problem.find(name)[token]),
                                              [](float value) { return std::isfinite(value); });
      EXPECT_EQ(finite, token < 3) << name << " " << token;
    }
  }
}

TEST(Generate, AnExhaustiveActivationSeesEveryFiniteValue) {
  const Tensor z =
      make("op=activation fp16 gated=false intermediate=1024 tokens=64 data=exhaustive").problem.find("z");
  const std::span<const uint16_t> codes = z.values<uint16_t>();
  EXPECT_EQ(std::set(codes.begin(), codes.end()).size(), 65536 - 2048);
}

}  // namespace
}  // namespace moecheck
