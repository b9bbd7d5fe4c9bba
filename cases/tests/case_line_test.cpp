#include "cases/generate/case_line.h"

#include <fstream>
#include <set>

#include "cases/stand_ins.h"
#include "cases/suite.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string canonical(std::string_view text) { return to_string(parse_case_line(text)); }

std::vector<std::string> lines_of(const Suite& suite) {
  std::vector<std::string> lines;
  for (const CaseLine& line : suite.cases()) lines.push_back(to_string(line));
  return lines;
}

TEST(CaseLine, PrintsOneCanonicalForm) {
  EXPECT_EQ(canonical("seed=7  DATA=Lattice FP8-block\ttokens=129 qwen3-30b-a3b tp=1"),
            "qwen3-30b-a3b fp8_block tokens=129 data=lattice seed=7 v=1");
  EXPECT_EQ(canonical("bf16 experts=2 top_k=1 hidden=128 intermediate=128 tokens=65"),
            "bf16 experts=2 top_k=1 hidden=128 intermediate=128 tokens=65 data=dense seed=0 v=1");
  EXPECT_EQ(canonical("op=quantize scheme=fp8_block fnuz=true dtype=fp16"),
            "op=quantize fp8_block_fnuz dtype=fp16 hidden=256 tokens=16 data=dense seed=0 v=1");
  EXPECT_THAT(canonical("bf16 alpha=1.702 routing.eps=1e-20"), HasSubstr("alpha=1.702 routing.eps=1e-20"));
}

TEST(CaseLine, RanksChangeNoBytesOfTheLayer) {
  const Case plain = generate(parse_case_line("bf16 tokens=9"));
  const Case spread = generate(parse_case_line("bf16 tokens=9 ranks=4 rank=2 spread=gap"));
  EXPECT_THAT(spread.line, HasSubstr(" ranks=4 spread=gap tokens=9 "));
  EXPECT_EQ(all_tensors(spread.problem), all_tensors(plain.problem));
  EXPECT_REFUSED(parse_case_line("bf16 ranks=4 rank=4"), "from 0 to 3");
  EXPECT_REFUSED(parse_case_line("bf16 ranks=9"), "for 8 experts");
  EXPECT_REFUSED(parse_case_line("bf16 ranks=2 ep=2"), "whole layer");
  EXPECT_REFUSED(parse_case_line("bf16 spread=gap"), "needs ranks");
  EXPECT_REFUSED(parse_case_line("fp8_tensor ranks=2"), "scales=static");
  EXPECT_REFUSED(parse_case_line("bf16 ranks=8 load=one_rank"), "which has 1");
}

TEST(CaseLine, LoadOneRankRoutesOnlyToTheLastRank) {
  const Case test =
      generate(parse_case_line("bf16 experts=19 top_k=4 ranks=4 load=one_rank placement=round_robin"));
  const std::span<const int32_t> ids = test.problem.inputs.at("topk_ids").values<int32_t>();
  EXPECT_THAT(std::set(ids.begin(), ids.end()), ElementsAre(3, 7, 11, 15));
}

TEST(CaseLine, AModelGivesDefaultsThatKeysOverride) {
  const CaseLine line = parse_case_line("deepseek-v3 tp=8 hidden=256");
  EXPECT_EQ(line.scheme.name, "fp8_block");
  EXPECT_EQ(line.experts, 256);
  EXPECT_EQ(line.hidden, 256);
  EXPECT_EQ(line.shared, SharedExpert::Separate);
  EXPECT_FALSE(parse_case_line("gpt-oss-20b limit=none").activation.limit);
  EXPECT_FALSE(parse_case_line("bf16 activation=relu2").activation.gated);
}

TEST(CaseLine, EveryModelPrintsWithoutItsName) {
  for (const Model& model : model_presets()) {
    const CaseLine line = case_line_for(model);
    EXPECT_EQ(parse_case_line(to_string(line)), line) << model.name;
    EXPECT_EQ(estimate_cost(line).weight_bytes, estimate_cost(parse_case_line(model.name)).weight_bytes);
  }
}

TEST(CaseLine, MistakesGetSuggestions) {
  EXPECT_REFUSED(parse_case_line("bf16 tokns=3"), "did you mean 'tokens'");
  EXPECT_REFUSED(parse_case_line("fp8_blok"), "did you mean 'fp8_block'");
  EXPECT_REFUSED(parse_case_line("qwen3-30b-a3"), "did you mean 'qwen3-30b-a3b'");
  EXPECT_REFUSED(parse_case_line("bf16 data=latice"), "did you mean 'lattice'");
  EXPECT_REFUSED(parse_case_line("bf16 score=sigmoid"), "did you mean 'routing.score'");
  EXPECT_REFUSED(parse_case_line("bf16 routing.score=sigmod"), "did you mean 'sigmoid'");
  EXPECT_REFUSED(parse_case_line("bf16 tokens=1,16"), "whole number");
  EXPECT_REFUSED(parse_case_line("bf16 tokens="), "needs a value");
  EXPECT_REFUSED(parse_case_line("bf16 route=given routing.n_group=0"), "routing.n_group");
  EXPECT_REFUSED(parse_case_line("bf16 route=given routing.n_group=9000000000000000000"), "routing.n_group");
  EXPECT_REFUSED(parse_case_line("bf16 fp16"), "twice");
  EXPECT_REFUSED(parse_case_line("bf16 alpha=nan"), "finite");
  EXPECT_REFUSED(parse_case_line(" "), "empty");
  EXPECT_REFUSED(parse_case_line("bf16 v=2"), "v=1 only");
  EXPECT_REFUSED(parse_case_line("op=gemm top_k=2"), "takes no key 'top_k'");
}

TEST(CaseLine, MayBePastedButHoldsNoOtherBytes) {
  EXPECT_EQ(canonical("\uFEFFFP8-Block\u00A0Tokens=3\r\n"), canonical("fp8_block tokens=3"));
  EXPECT_REFUSED(parse_case_line(std::string("bf16 to\0kens=3", 14)), "the byte 0x00 after 'bf16 to'");
  EXPECT_REFUSED(parse_case_line("qwen3\u201330b-a3b"), "the byte 0xe2 after 'qwen3'");
  EXPECT_REFUSED(parse_case_line("bf16" + std::string(4093, ' ')), "longer than the limit, 4096 bytes");
}

TEST(CaseLine, ImpossibleCasesAreRefused) {
  EXPECT_REFUSED(parse_case_line("bf16 tokens=-1"), "tokens must be from 0");
  EXPECT_REFUSED(parse_case_line("bf16 hidden=9223372036854775807"), "hidden must be from 1");
  EXPECT_REFUSED(parse_case_line("bf16 tokens=16000000 hidden=1000000"), "at most 2^32");
  EXPECT_REFUSED(parse_case_line("bf16 experts=60000 hidden=8192 intermediate=8192"), "GiB");
  EXPECT_REFUSED(parse_case_line("bf16 experts=2 top_k=3"), "top_k must be from 1 to 2");
  EXPECT_REFUSED(parse_case_line("bf16 tp=2 tp_rank=2"), "tp_rank");
  EXPECT_REFUSED(parse_case_line("mxfp4 hidden=100"), "but 128 is");
  EXPECT_REFUSED(parse_case_line("qwen3-30b-a3b int4_a16 tp=4"), "at tp=4");
  EXPECT_REFUSED(parse_case_line("bf16 scales=static"), "fp8_tensor and nvfp4 do");
  EXPECT_REFUSED(parse_case_line("bf16 route=logits load=no_expert"), "route=given");
  EXPECT_REFUSED(parse_case_line("bf16 x_std=2"), "data=normal");
  EXPECT_REFUSED(parse_case_line("op=activation data=exhaustive"), "tokens=512");
  EXPECT_REFUSED(parse_case_line("op=quantize fp8_tensor tokens=0"), "scale of no tokens");
  EXPECT_REFUSED(parse_case_line("bf16 shared=gated shared_scheme=fp8_block_fnuz"), "only beside");
}

TEST(CaseLine, ALatticeThatDoesNotExistIsRefused) {
  EXPECT_REFUSED(parse_case_line("bf16 route=router data=lattice"), "inexact weights");
  EXPECT_REFUSED(parse_case_line("bf16 top_k=3 route=logits data=lattice"), "never exact");
  EXPECT_REFUSED(parse_case_line("bf16 limit=2 data=lattice"), "use data=dense");
  CaseLine line = parse_case_line("mxfp4 limit=10");
  line.data = Data::Lattice;
  EXPECT_TRUE(lattice_obstacle(line));
  line.activation.limit.reset();
  EXPECT_FALSE(lattice_obstacle(line));
}

TEST(CaseLine, KeysCanBeSetAfterwards) {
  const CaseLine line = parse_case_line("int4_a16 dtype=fp16 group_size=32 zero_points=true seed=3");
  EXPECT_EQ(with_keys(line, "scheme=bf16 tokens=5"), parse_case_line("bf16 tokens=5 seed=3"));
  EXPECT_EQ(with_keys(line, "nvfp4"), parse_case_line("nvfp4 dtype=fp16 seed=3"));
  EXPECT_EQ(with_keys(line, "model=mixtral-8x7b tp=2").hidden, 4096);
  EXPECT_REFUSED(with_keys(line, "tp=3"), "multiple");
}

TEST(CaseLine, SizesRoundUpForEachRank) {
  const CaseLine line =
      parse_case_line("mxfp4 hidden=288 intermediate=320 tp=2 shared=separate shared_intermediate=64");
  const CaseLine rounded = round_up_sizes(line, {.hidden = 48, .intermediate = 128});
  EXPECT_EQ(rounded.hidden, 288);
  EXPECT_EQ(rounded.intermediate, 512);
  EXPECT_EQ(rounded.shared_intermediate, 256);
  EXPECT_EQ(round_up_sizes(line, {}), line);
}

TEST(CaseLine, CostFollowsTheRankAndTheSample) {
  const CaseCost cost = estimate_cost(parse_case_line("deepseek-v3 tp=8 shared=none tokens=8192 sample=512"));
  EXPECT_EQ(cost.products, 512.0 * 8 * 3 * 7168 * 256);
  EXPECT_NEAR(cost.weight_bytes, 256.0 * 3 * 7168 * 256, 1e6);
}

TEST(Suite, EveryBuiltInLineParsesBackToItself) {
  EXPECT_THAT(suite_names(),
              ElementsAre("bringup", "dispatch", "grid", "large", "nightly", "ranks", "smoke"));
  for (const std::string& name : suite_names()) {
    for (const CaseLine& line : load_suite(name).cases()) {
      ASSERT_EQ(parse_case_line(to_string(line)), line) << to_string(line);
    }
  }
  EXPECT_EQ(load_suite("grid").cases().size(), 30);
  EXPECT_TRUE(load_suite("bringup").ladder);
}

TEST(Suite, SmokeAndDispatchHaveEveryOp) {
  std::set<Op> ops;
  for (const CaseLine& line : load_suite("smoke").cases()) ops.insert(line.op);
  EXPECT_EQ(ops.size(), 6);
  for (const CaseLine& line : load_suite("dispatch").cases()) ops.insert(line.op);
  EXPECT_EQ(ops.size(), kOpNames.names.size());
}

// Else --require would fail a correct backend that offers only the whole layer.
TEST(Suite, TheMainSuitesHaveALayerInEveryScheme) {
  std::vector<std::string> labels = scheme_names();
  labels.insert(labels.end(), {"fp8_tensor_fnuz", "fp8_channel_fnuz", "fp8_block_fnuz"});
  for (const std::string suite : {"smoke", "bringup", "nightly"}) {
    std::set<std::string> schemes;
    for (const CaseLine& line : load_suite(suite).cases()) {
      if (line.op == Op::MoeLayer) schemes.insert(scheme_label(line.scheme));
    }
    EXPECT_THAT(schemes, ::testing::IsSupersetOf(suite == "bringup" ? standard_scheme_names() : labels))
        << suite;
  }
}

TEST(Suite, GivesAnyOtherPairTheCasesOfAStandardScheme) {
  const Suite smoke = load_suite("smoke");
  for (const char* name : {"int4_a8", "nvfp4_token", "int8_mxfp4"}) {
    Suite suite = smoke;
    add_cases_in(find_scheme(name), suite);
    std::set<Data> probes;
    std::set<Op> ops;
    for (const CaseLine& line : suite.cases()) {
      if (line.scheme.name != name) continue;
      EXPECT_EQ(parse_case_line(to_string(line)), line);
      ops.insert(line.op);
      if (is_probe(line.data)) probes.insert(line.data);
    }
    EXPECT_EQ(probes.size(), 12) << name;
    EXPECT_THAT(ops, ::testing::IsSupersetOf({Op::MoeLayer, Op::Gemm, Op::Quantize})) << name;
  }
}

TEST(Suite, AxesAreCrossedAndRepeatsDropped) {
  const testing::TemporaryFolder folder;
  std::ofstream(folder / "mine.json") << R"({"format": 1,  // saved by hand
      "cases": [[["bf16", "int8"], "op=gemm", {"tokens": [1, 2]}], "op=gemm tokens=1 bf16",]})";
  const Suite suite = load_suite((folder / "mine.json").string());
  EXPECT_EQ(suite.name, "mine");
  EXPECT_THAT(lines_of(suite),
              ElementsAre(canonical("op=gemm bf16 tokens=1"), canonical("op=gemm bf16 tokens=2"),
                          canonical("op=gemm int8 tokens=1"), canonical("op=gemm int8 tokens=2")));
}

TEST(Suite, WholeNumbersMayHaveAPoint) {
  EXPECT_THAT(lines_of(parse_suite(R"({"format": 1.0, "cases": [["bf16", {"tokens": [2.0, 1e3]}]]})", "a")),
              ElementsAre(canonical("bf16 tokens=2"), canonical("bf16 tokens=1000")));
}

TEST(Suite, TooManyCasesAreRefusedBeforeAnyIsRead) {
  std::string entry = R"(["no_such_scheme")";
  for (int axis = 0; axis < 16; ++axis) entry += R"(, ["", ""])";
  EXPECT_REFUSED(parse_suite(fmt::format(R"({{"format": 1, "cases": [{0}], {0}]]}})", entry), "a"),
                 "more cases than the limit, 100000");
}

TEST(Suite, MistakesNameTheFileAndTheCase) {
  EXPECT_REFUSED(load_suite("smok"), "did you mean 'smoke'");
  EXPECT_REFUSED(load_suite("no-such-suite.json"), "no-such-suite.json");
  EXPECT_REFUSED(parse_suite(R"({"cases": ["bf16"]})", "a.json"), "\"format\": 1");
  EXPECT_REFUSED(parse_suite(R"({"format": 1, "case": []})", "a.json"), "did you mean 'cases'");
  EXPECT_REFUSED(parse_suite(R"({"format": 1, "cases": []})", "a.json"), "no cases");
  EXPECT_REFUSED(parse_suite(R"({"format": 1, "cases": [["bf16", []]]})", "a.json"), "empty");
  EXPECT_REFUSED(parse_suite(R"({"format": 1, "groups": [{"name": "g", "cases": ["bf17"]}]})", "a.json"),
                 "a.json: group 'g', case 'bf17'");
}

}  // namespace
}  // namespace moecheck
