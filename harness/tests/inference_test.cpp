// What `check` finds out by itself, and what is legal of that.
#include "harness/identify/inference.h"

#include <gmock/gmock.h>

#include <fstream>

#include "cases/files/json.h"
#include "harness/runs/across_cases.h"
#include "harness/store/run_file.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::run_moecheck;

Profile profile_of(const std::string& fields) {
  return profile_from_params(params_from_json_text("{" + fields + "}"));
}

// A Hopper kernel that shows only `out`.
class ModelledKernel : public Backend {
 public:
  using Compute = std::function<Tensor(const Case&)>;

  explicit ModelledKernel(Compute compute, Params declared = {})
      : compute_(std::move(compute)), declared_(std::move(declared)) {
    description_.device.arch = "sm_90";
  }

  const BackendDescription& description() const override { return description_; }
  Acceptance accept(const Case& /*test*/, const std::string& /*tactic*/) override {
    return {.profile = declared_};
  }
  RunResult run(const Case& test, const std::string& /*tactic*/, const RunOptions& /*options*/) override {
    ++calls;
    const Tensor out = compute_(test);
    if (!out) return {{Outcome(quoting(FailureKind::MalformedOutput, "it broke"))}};
    return {.outputs = {{"out", out}}};
  }
  Timing time(const Case& /*test*/, const std::string& /*tactic*/,
              const TimingOptions& /*options*/) override {
    return {};
  }
  Repeats repeat(const Case& /*test*/, const std::string& /*tactic*/, const Tensor& /*out*/,
                 int64_t /*calls*/) override {
    return {};
  }
  Ceilings ceilings() override { return {}; }
  void restart() override {}
  std::map<std::string, std::string> loaded_code() override { return {}; }
  Completion capture(const Case& /*test*/, const std::string& /*tactic*/,
                     const RunOptions& /*options*/) override {
    return {};
  }
  RunResult replay(const Case& /*test*/) override { return {}; }
  Completion release_graph() override { return {}; }

  Result check(const std::string& line) {
    const Case test = generate(parse_case_line(line));
    Examination examination = examiner_.examine(*this, test, "default", Properties::None);
    inference_.strengthen(*this, test, examiner_.profiles(), examination);
    return examination.result;
  }

  int64_t calls = 0;

 private:
  Compute compute_;
  Params declared_;
  BackendDescription description_;
  Examiner examiner_{std::make_shared<WeightCache>(), ProfileChoice()};
  ProfileInference inference_;
};

ModelledKernel::Compute by(const std::string& fields) {
  return
      [profile = profile_of(fields)](const Case& test) { return run_layer(test.problem, profile).at("out"); };
}

bool is_a_probe(const Case& test) { return test.weights_id.find(" probe ") != std::string::npos; }

const std::string kTritonFp8 =
    R"json("unit": "sm90_wgmma_fp8", "scaling": "block_product", "epilogue": "w", "combine": "f32",
    "round": "gemm1,act,gemm2,weighted,out", "act_math": "g*rcp(1+ex2(-a*log2e))",
    "x_quant": "sglang_group_v2/multiplier=M*rcp(a)", "act_quant": "sglang_group_v2/multiplier=M*rcp(a)")json";
const std::string kFusedBf16 =
    R"json("unit": "sm90", "epilogue": "", "combine": "f32/run=4/lanes=4/merge=halves",
    "round": "act,gemm2,out", "act_math": "fma(0.5*g,tanh_approx(0.5*a),0.5*g)")json";

TEST(Inference, MakesAnUndeclaredKernelBitExactAndProbesItOnce) {
  ModelledKernel kernel(by(kTritonFp8));
  const Result first = kernel.check("fp8_block tokens=100");
  EXPECT_EQ(first.outcome.verdict(), Verdict::BitExact) << first.message();
  EXPECT_GT(first.identified.value().bound_before, 0.03);
  const int64_t calls = kernel.calls;
  EXPECT_EQ(kernel.check("fp8_block tokens=9 top_k=3 expert_bias=true routed_scale=2.5").outcome.verdict(),
            Verdict::BitExact);
  EXPECT_EQ(kernel.check("fp8_block tokens=9 data=ties").outcome.verdict(), Verdict::BitExact);
  EXPECT_EQ(kernel.calls, calls + 2);
}

TEST(Inference, LearnsFromTheCaseWhatItsProbesLack) {
  ModelledKernel kernel(by(kFusedBf16 + R"(, "gemm1.splits": 2, "gemm1.interleave": 256)"));
  const Result result = kernel.check("bf16 top_k=8 hidden=1024 tokens=16");
  EXPECT_EQ(result.outcome.verdict(), Verdict::BitExact) << result.message();
  EXPECT_THAT(result.identified.value().profile, HasSubstr("interleave"));
}

TEST(Inference, FollowsAKernelThatChangesWithTheBatch) {
  ModelledKernel kernel([](const Case& test) {
    const bool small = test.problem.find("x").dim(0) <= 16;
    return by(
        small
            ? kFusedBf16
            : R"("unit": "sm90_k8", "epilogue": "w", "combine": "by_slot", "round": "gemm1,act_fn,act,gemm2,out", "act_math": "divide")")(
        test);
  });
  for (const char* line : {"bf16 tokens=7", "bf16 tokens=70"})
    EXPECT_EQ(kernel.check(line).outcome.verdict(), Verdict::BitExact) << line;
}

TEST(Inference, NarrowsTheBoundOfAKernelWhoseSecondGemmItCannotFit) {
  ModelledKernel kernel(
      by(kTritonFp8 + R"(, "gemm2.unit": "truncated/L=64/F=19", "gemm2.scaling": "block")"));
  const Result result = kernel.check("fp8_block hidden=512 intermediate=256");
  ASSERT_EQ(result.outcome.verdict(), Verdict::Bounded) << result.message();
  EXPECT_LT(result.outcome.evidence().bound_width.value(), 0.015);
  EXPECT_GT(result.identified.value().bound_before, 0.03);
  EXPECT_THAT(result.identified.value().nearest, HasSubstr("sm90_wgmma_fp8"));
}

TEST(Inference, NeverFailsAKernelThatIsNotWhatItsProbesShowed) {
  ModelledKernel kernel([](const Case& test) {
    return by(
        is_a_probe(test)
            ? kTritonFp8
            : R"("unit": "truncated/L=64/F=19", "scaling": "block", "x_quant": "vllm_group_ue8m0", "act_quant": "vllm_group_ue8m0")")(
        test);
  });
  const Result result = kernel.check("fp8_block hidden=512");
  EXPECT_EQ(result.status(), Status::Pass) << result.message();
}

TEST(Inference, ExcusesNothingThatMustBeDeclared) {
  ModelledKernel quantizing(by(kFusedBf16 + R"(, "route_quant": "mxfp8:rceil")"));
  EXPECT_EQ(quantizing.check("bf16").status(), Status::Fail);
  // The bound cannot see so few 16-bit adds, and the search must not bless them.
  ModelledKernel split(by(kTritonFp8 + R"(, "gemm2.splits": 2, "gemm2.narrow_splits": true)"));
  EXPECT_EQ(split.check("fp8_block intermediate=256").outcome.verdict(), Verdict::Bounded);
}

TEST(Inference, KeepsToWhatIsDeclared) {
  const Params stream_k{
      {"splits", int64_t{3}}, {"narrow_splits", true}, {"stream_k", "m=8/n=128/k=128/blocks=12/least=2"}};
  Params fields = params_from_json_text("{" + kFusedBf16 + "}");
  fields.merge(stream_k);
  ModelledKernel honest(
      [&](const Case& test) { return run_layer(test.problem, profile_from_params(fields)).at("out"); },
      stream_k);
  EXPECT_EQ(honest.check("bf16 hidden=640").outcome.verdict(), Verdict::BitExact);
  ModelledKernel mistaken(by(kFusedBf16), {{"act_math", "correct"}});
  EXPECT_EQ(mistaken.check("bf16").outcome.verdict(), Verdict::Bounded);
}

TEST(Inference, ReportsAProbeThatFailsAndSendsNoMore) {
  ModelledKernel kernel([](const Case& test) { return is_a_probe(test) ? Tensor() : by(kFusedBf16)(test); });
  const Result result = kernel.check("bf16");
  EXPECT_EQ(result.outcome.verdict(), Verdict::Bounded);
  EXPECT_THAT(result.identified.value().problem, HasSubstr("FAILED on a probe"));
  StoredRun run{.complete = true, .results = {result}};
  conclude(run);
  EXPECT_EQ(exit_code_of(run), ExitCode::Failed);
  kernel.check("fp16");
  EXPECT_EQ(kernel.calls, 3);
}

Legality legality_of(const std::string& line, const std::string& fields, const std::string& arch = "sm_90") {
  return check_legal(profile_of(fields), generate(parse_case_line(line)).problem, arch);
}

TEST(Legality, AllowsWhatIsAsExactAsTheVerdictsAssume) {
  for (const auto& [line, fields] : std::vector<std::pair<std::string, std::string>>{
           {"fp8_block", kTritonFp8},
           {"bf16", kFusedBf16},
           {"bf16 beta=1", R"json("act_math": "fma(g*sigmoid(a),up,g*sigmoid(a))")json"},
           {"bf16 activation=gelu", R"json("act_math.gelu": "0.5*g*(1+erff(g*0.70710678))")json"},
           {"fp8_block",
            R"("unit": "truncated/L=32/F=16", "scaling": "block", "scale_dtype": "layer", "cuts": 96)"}}) {
    const Legality legality = legality_of(line, fields);
    EXPECT_EQ(legality.objection, std::nullopt) << fields;
    EXPECT_THAT(legality.extras, IsEmpty()) << fields;
  }
}

TEST(Legality, NamesWhatIsLessExact) {
  for (const auto& [line, fields, words] : std::vector<std::array<std::string, 3>>{
           {"fp16", R"json("act_math": "g*(0.5*tanh_f16(0.5*a)+0.5)")json", "in 16 bits"},
           {"bf16", R"("unit": "truncated/L=32/F=16")", "its own matrix unit"},
           {"fp8_block", R"("act_quant": "vllm_group/group=64")", "its own quantizer"},
           {"fp8_block", R"("unit": "sm90_wgmma_fp8", "scaling": "block_rescaled")",
            "across scale blocks"}}) {
    const Legality legality = legality_of(line, fields, "");
    EXPECT_EQ(legality.objection, std::nullopt) << fields;
    EXPECT_THAT(legality.extras, Contains(HasSubstr(words))) << fields;
  }
}

TEST(Legality, LetsNoFormulaOrUnitExcuseAFault) {
  for (const auto& [line, fields, words] : std::vector<std::array<std::string, 3>>{
           {"bf16", R"json("act_math": "g*sigmoid(1.702*a)")json", "is not silu"},
           {"bf16", R"json("act_math": "min(g,1000)*sigmoid(a)")json", "is not silu"},
           {"bf16", R"json("act_math": "g*sigmoid(a)*min(u,100)")json", "is not silu"},
           {"bf16 alpha=1.702", R"json("act_math": "g*sigmoid(g)")json", "with alpha 1.702"},
           {"bf16 activation=gelu", R"json("act_math.gelu": "g*sigmoid(g)")json", "is not gelu"},
           {"bf16", R"("unit": "truncated/L=16/F=10")", "10 fraction bits"},
           {"bf16", R"("unit": "sm90/floor=-4")", "loses small sums"},
           {"fp8_block", R"("act_quant": "vllm_group/group=256")", "groups of 256"},
           {"fp8_block", R"("x_quant": "vllm_group/multiplier=0.99/s")", "times the scale"}}) {
    EXPECT_THAT(legality_of(line, fields).objection.value_or(""), HasSubstr(words)) << fields;
  }
}

TEST(CheckCommand, TellsAHiddenRouteByTheSmallOutputsThatShowIt) {
  const std::string line =
      "mxfp8 experts=9 top_k=6 hidden=32 intermediate=64 routed_scale=2 tp=2 tp_rank=1 route=logits "
      "logits=underflow tokens=25 data=probe_weight seed=189247";
  const auto run = run_moecheck({"check", "--backend", "faulty", "--tactic", "none", line});
  EXPECT_THAT(run.out, HasSubstr(" 0 failed"));
}

TEST(CheckCommand, KeepsWhatItIdentifiedWithTheRun) {
  const testing::TemporaryFolder folder;
  const std::string line = "bf16 hidden=64 intermediate=64";
  const std::string nothing = (folder / "nothing.json").string();
  std::ofstream(nothing) << "{}";
  const std::vector<std::string> check{"check", "--backend",
                                       (testing::build_dir() / "tests/plugins/example.so").string(), line};
  const auto with = [&](const std::vector<std::string>& options) {
    std::vector<std::string> words = check;
    words.insert(words.end(), options.begin(), options.end());
    return run_moecheck(words).out;
  };
  EXPECT_THAT(with({"--profile", nothing, "--no-identify"}), HasSubstr("(bounded to"));
  EXPECT_THAT(with({"--profile", nothing, "--out", (folder / "run").string()}),
              HasSubstr("(bit-exact, by identified-"));
  const Result stored = read_run(folder / "run").results.at(0);
  EXPECT_THAT(with({"--profile", (folder / "run/identified" / (stored.profile + ".json")).string()}),
              HasSubstr("(bit-exact)"));
}

TEST(IdentifyCommand, FitsTheMatrixUnitOfAnUnknownChip) {
  const testing::TemporaryFolder folder;
  const std::string plugin = (testing::build_dir() / "tests/plugins/short_sums.so").string();
  const auto found = run_moecheck(
      {"identify", "--backend", plugin, "bf16 hidden=128 intermediate=128", "--out", folder.path().string()});
  ASSERT_EQ(found.exit_code, 0) << found.out << found.err;
  EXPECT_THAT(found.out, HasSubstr("unit=truncated/L=8/F=16 "));
  const auto check = run_moecheck(
      {"check", "--backend", plugin, "--profile", (folder / "profile.json").string(), "--no-properties",
       "bf16 hidden=1024 tokens=5", "bf16 top_k=4 data=wide", "op=gemm bf16 hidden=512"});
  EXPECT_THAT(check.out, ::testing::ContainsRegex("example +bf16 +3\n.*3 passed, 0 failed"));
}

TEST(Bringup, PrintsItsLadderRungByRung) {
  const std::string plugin = (testing::build_dir() / "tests/plugins/example.so").string();
  const auto run =
      run_moecheck({"check", "--backend", plugin, "--suite", "bringup", "--tokens", "16", "--no-properties"});
  EXPECT_THAT(run.out, ::testing::ContainsRegex(
                           "casts +not checked.*quantizers +not checked.*activation +holds in part"));
}

}  // namespace
}  // namespace moecheck
