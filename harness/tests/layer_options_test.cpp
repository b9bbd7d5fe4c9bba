// The options that a backend opts in to, from their definitions to each verdict.
#include <cmath>

#include "cases/generate/case_line.h"
#include "cases/recorded_case.h"
#include "harness/judge/judge.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/named_profiles.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::HasSubstr;

Case case_of(const std::string& line) { return generate(parse_case_line(line)); }

Tensor halves(const Shape& shape, const std::vector<float>& values) {
  return encode_all(kBf16, shape, values);
}

// One token, and one expert whose h is x[0] and whose result is (h, 3h).
TensorMap tiny_layer(float x, float weight) {
  return {{"x", halves({1, 2}, {x, 0})},
          {"topk_ids", Tensor::from_values(DType::I32, {1, 1}, std::vector<int32_t>{0})},
          {"topk_weights", f32_tensor({1, 1}, std::vector{weight})},
          {"w13", halves({1, 1, 2}, {1, 0})},
          {"w2", halves({1, 2, 1}, {1, 3})}};
}

std::vector<float> out_of(const Params& options, const TensorMap& tensors, const Profile& profile = {}) {
  Params params{{"scheme", "bf16"}, {"activation", "identity"}, {"gated", false}};
  params.merge(options);
  return to_floats(run_op(read_problem(params, tensors), profile).at("out"));
}

Judgement judge_open(const Case& test, const Problem& computed, const Profile& kernel = {}) {
  return judge(test, run_op(computed, kernel), open_profile(), "cpu");
}

TEST(WeightOnAct, ComesBeforeTheBiasOfTheSecondGemm) {
  TensorMap tensors = tiny_layer(4, 0.5F);
  tensors["b2"] = f32_tensor({1, 2}, std::vector{10.0F, 20.0F});
  EXPECT_EQ(out_of({}, tensors), (std::vector{7.0F, 16.0F}));
  EXPECT_EQ(out_of({{"weight_on", "act"}}, tensors), (std::vector{12.0F, 26.0F}));
}

TEST(WeightOnAct, MayBeDeclaredOrComeWithTheModel) {
  const Profile kernel{.weighs_act = true};
  for (const std::string scheme : {"mxfp4_a8", "nvfp4"}) {
    const std::string sizes = scheme + " experts=8 top_k=2 hidden=256 intermediate=128";
    const Case plain = case_of(sizes);
    const TensorMap outputs = run_op(plain.problem, kernel);
    EXPECT_EQ(judge(plain, outputs, open_profile(), "cpu").status(), Status::Fail);
    EXPECT_EQ(judge(plain, outputs, profile_from_params({{"weight_on", "act"}}), "cpu").status(),
              Status::Pass);

    const testing::TemporaryFolder folder;
    write_case_file(folder / "case", case_of("deepseek-v4-flash " + sizes), {});
    const Case model = read_case_file(folder / "case");
    EXPECT_EQ(judge_open(model, model.problem, kernel).status(), Status::Pass);
    EXPECT_EQ(judge_open(model, model.problem).status(), Status::Pass);
    Problem wrong = model.problem;
    layer_spec(wrong).routed_scale = 1.2F;
    EXPECT_EQ(judge_open(model, wrong, kernel).status(), Status::Fail);
  }
  EXPECT_THAT(check_legal(kernel, case_of("bf16 expert_bias=true").problem).objection.value_or(""),
              HasSubstr("b2"));
}

// The sum is 257 and 771, which bf16 rounds to 256 and 772. The weight times 3 rounds to 3 + 1/64.
TEST(RoutedScale, MultipliesWhatTheProfileSays) {
  const auto scaled = [](ScaledValue value, const std::set<RoundingPoint>& round) {
    return out_of({{"routed_scale", 3.0}}, tiny_layer(256, 257.0F / 256),
                  {.round = round, .routed_scale = value});
  };
  EXPECT_EQ(scaled(ScaledValue::Sum, {}), (std::vector{771.0F, 2313.0F}));
  EXPECT_EQ(scaled(ScaledValue::RoundedSum, {}), (std::vector{768.0F, 2316.0F}));
  EXPECT_EQ(scaled(ScaledValue::Weight, {RoundingPoint::Weight}), (std::vector{772.0F, 2316.0F}));
}

TEST(RoutedScale, LeavesTheSharedExpertAlone) {
  TensorMap tensors = tiny_layer(4, 0.5F);
  tensors["shared_w13"] = halves({1, 2}, {1, 0});
  tensors["shared_w2"] = halves({2, 1}, {5, 7});
  for (const bool fused : {false, true})
    EXPECT_EQ(out_of({{"routed_scale", 2.0}, {"shared_fused", fused}}, tensors), (std::vector{24.0F, 40.0F}));
  EXPECT_REFUSED(parse_case_line("bf16 routed_scale=2 unsummed=true"), "no sum");
}

TEST(RoutedScale, IsBitExactOnlyWhereItsFormIsDeclared) {
  const Case test = case_of("bf16 routed_scale=2.5");
  const Profile kernel{.routed_scale = ScaledValue::RoundedSum};
  const TensorMap outputs = run_op(test.problem, kernel);
  EXPECT_EQ(judge(test, outputs, kernel, "cpu").outcome.verdict(), Verdict::BitExact);
  EXPECT_EQ(judge(test, outputs, {}, "cpu").outcome.verdict(), Verdict::Bounded);
  EXPECT_EQ(judge(test, outputs, {}, "cpu").status(), Status::Pass);
  EXPECT_EQ(judge(test, outputs, {.routed_scale = ScaledValue::Sum}, "cpu").status(), Status::Fail);
}

struct Slip {
  const char* keys;
  void (*make)(Problem&);
};

void expect_caught(const Slip& slip, const std::string& data, Verdict verdict) {
  for (const std::string scheme : {"bf16", "fp8_block", "nvfp4"}) {
    const Case test = case_of(fmt::format("{} {} data={}", scheme, slip.keys, data));
    SCOPED_TRACE(test.line);
    const Judgement right = judge_open(test, test.problem);
    EXPECT_EQ(right.status(), Status::Pass) << right.outcome.message();
    EXPECT_EQ(right.outcome.verdict(), verdict);
    Problem wrong = test.problem;
    slip.make(wrong);
    const Judgement judgement = judge_open(test, wrong);
    EXPECT_EQ(judgement.status(), Status::Fail);
    EXPECT_EQ(judgement.outcome.verdict(), verdict);
  }
}

TEST(Verdicts, CatchAKernelThatMisplacesTheWeightOrTheScale) {
  for (const Slip& slip : std::initializer_list<Slip>{
           {"weight_on=act expert_bias=true", [](Problem& p) { layer_spec(p).weight_on = WeightOn::Output; }},
           {"routed_scale=2.5 shared=separate", [](Problem& p) { layer_spec(p).routed_scale = 1; }},
           {"routed_scale=2.5 weight_on=act", [](Problem& p) { layer_spec(p).routed_scale = 2.25F; }}}) {
    expect_caught(slip, "dense", Verdict::Bounded);
    expect_caught(slip, "lattice", Verdict::Lattice);
  }
}

// x = (1, 2, 3) goes down to v = (4, 0), so m = (2, 6) and its RMS is sqrt(20).
TEST(Latent, ProjectsAroundTheRoutedExpertsOnly) {
  TensorMap tensors = tiny_layer(0, 0.5F);
  tensors["x"] = halves({1, 3}, {1, 2, 3});
  tensors["latent_down"] = halves({2, 3}, {1, 0, 1, 2, -1, 0});
  tensors["latent_up"] = halves({3, 2}, {1, 0, 0, 1, 1, -1});
  EXPECT_EQ(out_of({}, tensors), (std::vector{2.0F, 6.0F, -4.0F}));

  tensors["shared_w13"] = halves({1, 3}, {0, 1, 0});
  tensors["shared_w2"] = halves({3, 1}, {10, 20, 30});
  EXPECT_EQ(out_of({{"routed_scale", 2.0}}, tensors), (std::vector{24.0F, 52.0F, 52.0F}));

  tensors["latent_norm"] = halves({2}, {4, 8});
  EXPECT_EQ(out_of({{"latent_eps", 44.0}}, tensors), (std::vector{21.0F, 46.0F, 55.0F}));

  tensors.erase("latent_norm");
  tensors["latent_down_bias"] = f32_tensor({2}, std::vector{4.0F, 9.0F});
  tensors["latent_up_bias"] = f32_tensor({3}, std::vector{1.0F, 2.0F, 3.0F});
  EXPECT_EQ(out_of({}, tensors), (std::vector{25.0F, 54.0F, 55.0F}));
}

TEST(Latent, RefusesWhatHasNoMeaning) {
  EXPECT_REFUSED(parse_case_line("bf16 latent=512"), "latent must be from 0 to 256");
  EXPECT_REFUSED(parse_case_line("mxfp4 latent=48"), "latent must be a multiple of 32");
  EXPECT_REFUSED(parse_case_line("bf16 latent_norm=true"), "need latent=WIDTH");
  EXPECT_REFUSED(parse_case_line("bf16 latent=64 shared=fused"), "cannot be fused");
  EXPECT_REFUSED(parse_case_line("bf16 latent=64 latent_norm=true ep=2"), "the sum of all ranks");
}

TEST(Latent, SurvivesAFile) {
  const testing::TemporaryFolder folder;
  const Case test =
      case_of("int4_a16 latent=128 latent_norm=true latent_bias=true shared=gated route=router");
  write_case_file(folder / "case", test, {});
  const Problem read = read_case_file(folder / "case").problem;
  EXPECT_TRUE(read.op == test.problem.op);
  EXPECT_TRUE(run_op(read, {}) == run_op(test.problem, {}));
}

void swap_first_rows(Tensor& matrix) {
  std::vector<int64_t> rows = count_up(matrix.dim(0));
  std::swap(rows[0], rows[1]);
  matrix = matrix.gather(rows);
}

TEST(Verdicts, CatchAKernelThatGetsALatentStepWrong) {
  for (const Slip& slip : std::initializer_list<Slip>{
           {"latent=128 shared=separate", [](Problem& p) { swap_first_rows(p.weights.at("latent_down")); }},
           {"latent=128 shared=separate", [](Problem& p) { swap_first_rows(p.weights.at("latent_up")); }},
           {"latent=128 routed_scale=2", [](Problem& p) { layer_spec(p).routed_scale = 2.125F; }}}) {
    expect_caught(slip, "dense", Verdict::Bounded);
    expect_caught(slip, "lattice", Verdict::Lattice);
  }
  for (const Slip& slip : std::initializer_list<Slip>{
           {"latent=128 latent_norm=true", [](Problem& p) { layer_spec(p).latent.value().norm_eps.reset(); }},
           {"latent=128 latent_norm=true", [](Problem& p) { layer_spec(p).latent.value().norm_eps = 0.1F; }},
           {"latent=128 latent_bias=true", [](Problem& p) { p.weights.erase("latent_down_bias"); }},
           {"latent=128 latent_bias=true", [](Problem& p) { p.weights.erase("latent_up_bias"); }}}) {
    expect_caught(slip, "dense", Verdict::Bounded);
  }
}

TEST(Verdicts, FindAWrongRowOutsideTheSample) {
  for (const std::string keys : {"routed_scale=2.5", "latent=128", "latent=128 latent_norm=true"}) {
    const Case test = case_of("bf16 tokens=600 sample=4 shared=separate " + keys);
    const TensorMap outputs = run_op(test.problem, {});
    std::ranges::copy(outputs.at("out")[332].bytes(), outputs.at("out")[333].mutable_bytes().begin());
    EXPECT_EQ(judge(test, outputs, open_profile(), "cpu").status(), Status::Fail) << keys;
  }
}

TEST(ZeroExperts, ReturnTheTokenTimesItsWeight) {
  TensorMap tensors = tiny_layer(4, 0);
  tensors["topk_ids"] = Tensor::from_values(DType::I32, {1, 3}, std::vector<int32_t>{2, 0, 1});
  tensors["topk_weights"] = f32_tensor({1, 3}, std::vector{8.0F, 0.5F, 16.0F});
  EXPECT_EQ(out_of({{"zero_experts", 2}}, tensors), (std::vector{98.0F, 6.0F}));
  EXPECT_REFUSED(parse_case_line("bf16 zero_experts=2 shared=fused"), "keep it separate");
  EXPECT_REFUSED(parse_case_line("bf16 zero_experts=2 weight_on=input top_k=1"), "weight on the output");
}

TEST(ZeroExperts, MayJoinTheSumLast) {
  const Problem problem = case_of("bf16 top_k=4 zero_experts=4").problem;
  Problem moved = problem;
  std::vector<int64_t> routes = count_up(problem.find("topk_ids").size());
  const std::vector<int64_t> ids = to_integers(problem.find("topk_ids"));
  for (auto token = routes.begin(); token != routes.end(); token += 4)
    std::stable_partition(token, token + 4, [&](int64_t route) { return ids[route] < 8; });
  for (const char* name : {"topk_ids", "topk_weights"}) {
    Tensor& tensor = moved.inputs.at(name);
    tensor = tensor.reshaped({tensor.size(), 1}).gather(routes).reshaped(tensor.shape());
  }
  const Profile in_slots{.round = {}, .combine = Combine::F32};
  Profile last = in_slots;
  last.zero_experts_last = true;
  EXPECT_TRUE(run_op(problem, last) == run_op(moved, in_slots));
  EXPECT_FALSE(run_op(problem, last) == run_op(problem, in_slots));
  EXPECT_TRUE(is_complete(last, problem));
  EXPECT_FALSE(is_complete(in_slots, problem));
}

TEST(LayerParts, MayUseOnlyArithmeticThatIsAlwaysLegal) {
  const Problem problem = case_of("mxfp4 latent=128 shared=separate shared_scheme=fp8_block").problem;
  const auto objection = [&](const Params& fields) {
    return check_legal(profile_from_params(fields), problem, "sm_90").objection.value_or("");
  };
  EXPECT_EQ(objection({{"latent.unit", "sm90"}, {"shared.unit", "sm90_wgmma_fp8"}}), "");
  EXPECT_THAT(objection({{"latent.unit", "truncated/L=8/F=8"}}), HasSubstr("keeps 8 fraction bits"));
  EXPECT_THAT(objection({{"shared.unit", "sm89_fp8"}}), HasSubstr("shared.unit 'sm89_fp8'"));
  EXPECT_THAT(objection({{"shared.unit", "sm90"}, {"shared.scaling", "block_rescaled"}}),
              HasSubstr("shared.scaling"));
  EXPECT_THAT(objection({{"shared.unit", "sm90"}, {"shared.act_quant", "none"}}),
              HasSubstr("shared.act_quant"));
  EXPECT_REFUSED(objection({{"shared.x_quant", "vllm_group"}}), "needs shared.unit");
  EXPECT_REFUSED(objection({{"zero_experts", "first"}}), "zero_experts");
}

TEST(SharedLimit, ClampsTheSharedExpertAlone) {
  TensorMap tensors = tiny_layer(0, 1);
  tensors["x"] = halves({1, 2}, {64, 8});
  tensors["w13"] = halves({1, 2, 2}, {1, 0, 0, 1});
  tensors["w2"] = halves({1, 2, 1}, {1, 0});
  tensors["shared_w13"] = halves({2, 2}, {1, 0, 0, 1});
  tensors["shared_w2"] = halves({2, 1}, {0, 1});
  Params options{{"activation", "silu"}, {"gated", true}, {"limit", 32.0}};
  EXPECT_EQ(out_of(options, tensors), (std::vector{256.0F, 256.0F}));
  options.set("shared_limit", 0.0);
  EXPECT_EQ(out_of(options, tensors), (std::vector{256.0F, 512.0F}));
  options.set("shared_limit", 48.0);
  EXPECT_EQ(out_of(options, tensors), (std::vector{256.0F, 384.0F}));
}

TEST(Verdicts, CatchAKernelThatIgnoresAModelsOption) {
  const Slip no_zero_experts{"zero_experts=4 top_k=4", [](Problem& p) {
                               std::vector<int32_t> ids;
                               for (const int64_t id : to_integers(p.find("topk_ids")))
                                 ids.push_back(id < layer_spec(p).experts ? static_cast<int32_t>(id) : -1);
                               p.inputs["topk_ids"] =
                                   Tensor::from_values(DType::I32, p.find("topk_ids").shape(), ids);
                             }};
  expect_caught(no_zero_experts, "dense", Verdict::Bounded);
  expect_caught(no_zero_experts, "lattice", Verdict::Lattice);
  expect_caught(
      {"shared=separate limit=0.5 shared_limit=none", [](Problem& p) { layer_spec(p).shared_limit.reset(); }},
      "dense", Verdict::Bounded);
  for (const Slip& slip : std::initializer_list<Slip>{
           {"routing=renormalize expert_scale=true", [](Problem& p) { p.weights.erase("expert_scale"); }},
           {"routing=phi-3.5 routing.eps=0.1",
            [](Problem& p) { layer_spec(p).router.value().eps = 0.2F; }}}) {
    const Case test = case_of(fmt::format("bf16 {}", slip.keys));
    Problem wrong = test.problem;
    slip.make(wrong);
    EXPECT_EQ(judge_open(test, test.problem).status(), Status::Pass) << slip.keys;
    EXPECT_EQ(judge_open(test, wrong).status(), Status::Fail) << slip.keys;
  }
}

TEST(NamedProfiles, TritonsTilesShrinkWithTheBlocks) {
  const Case test = case_of("fp8_block group_size=32");
  const Profile profile = named_profile("vllm-triton-sm90", test.problem).value();
  EXPECT_EQ(judge(test, run_op(test.problem, profile), profile, "sm_90").status(), Status::Pass);
  EXPECT_EQ(named_profile("vllm-triton-sm90", case_of("fp8_block").problem).value().gemm1.interval, 128);
}

TEST(Fp8Table, PassesOnlyWhereItIsDeclared) {
  const Case test = case_of("int4_a8 shared=separate");
  const Profile kernel{.w_quant = kFp8Table};
  const TensorMap outputs = run_op(test.problem, kernel);
  EXPECT_EQ(judge(test, outputs, profile_from_params({{"w_quant", kFp8Table}}), "cpu").status(),
            Status::Pass);
  EXPECT_EQ(judge(test, outputs, {}, "cpu").status(), Status::Fail);
  EXPECT_REFUSED(run_op(case_of("int4_a16").problem, kernel), "INT4 weights and FP8 activations");
}

const std::vector<std::string> kFeatureLines{
    "bf16 zero_experts=4 top_k=4 routing=softmax ep=2",
    "bf16 shared=separate limit=1.5 shared_limit=none",
    "bf16 routing=phi-3.5",
    "bf16 routing=renormalize expert_scale=true",
    "fp8_block group_size=32",
    "nvfp4_token",
    "int4_a8",
    "mxfp8_int8",
    "fp8_tensor latent=64 routed_scale=2.5 shared=separate intermediate=256",
    "mxfp4_a8 latent=128 latent_norm=true latent_bias=true route=router intermediate=256",
    "fp8_block latent=128 ep=2 shared=separate data=lattice",
    "bf16 weight_on=act",
    "fp8_block weight_on=act shared=fused routed_scale=2.5",
    "nvfp4 routed_scale=2.827 shared=gated",
    "int4_a16 routed_scale=2.5 tokens=300 sample=4",
    "mxfp4_a8 routed_scale=2.5 quantized_x=true"};

TEST(Features, AreNeverSentToABackendThatDoesNotDeclareThem) {
  const testing::TemporaryFolder folder;
  const std::string plugin = testing::build_dir() / "tests/plugins/example.so";
  for (const std::string& line : kFeatureLines) {
    const testing::CommandResult result =
        testing::run_moecheck({"check", "--backend", plugin, "-v", "--out", folder / "run", line});
    EXPECT_EQ(result.exit_code, 3) << result.out << result.err;
    EXPECT_THAT(result.out, HasSubstr("does not declare the feature"));
  }
}

TEST(Features, PassOnTheCpuBackendWithEveryProperty) {
  const testing::TemporaryFolder folder;
  std::vector<std::string> arguments{"check", "--backend", "cpu", "--out", folder / "run"};
  arguments.insert(arguments.end(), kFeatureLines.begin(), kFeatureLines.end());
  const testing::CommandResult result = testing::run_moecheck(arguments);
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
}

}  // namespace
}  // namespace moecheck
