// Holds the reference to what Hopper GPUs computed. recordings/h100.json holds the results of this command:
//   moecheck check --backend cuda --tactic few_tokens,mma_sync --suite harness/tests/recordings/gemms.json
//                  --no-properties --out rec
#include <gmock/gmock.h>

#include "cases/files/json.h"
#include "cases/generate/case_line.h"
#include "harness/check/examiner.h"
#include "harness/store/run_file.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

GemmArithmetic arithmetic_of(const Result& recorded) {
  const std::string fp8 = recorded.tactic == "mma_sync" ? "sm90" : "sm90_wgmma_fp8";
  const std::map<std::string, GemmArithmetic> by_scheme{
      {"bf16", {"sm90", 0, Scaling::None}},        {"fp16", {"sm90", 0, Scaling::None}},
      {"fp8_tensor", {fp8, 128, Scaling::Tensor}}, {"fp8_block", {fp8, 128, Scaling::BlockProduct}},
      {"int8", {"int8", 0, Scaling::Tensor}},      {"nvfp4", {"sm90", 0, Scaling::Dequantize}}};
  return by_scheme.at(recorded.scheme);
}

bool gives(const Result& recorded, const GemmArithmetic& arithmetic) {
  const Problem problem = generate(parse_case_line(recorded.case_line)).problem;
  return output_hash(problem, run_op(problem, {.gemm1 = arithmetic})) == recorded.output_hash;
}

std::vector<Result> recorded_gemms() {
  return read_run(testing::source_dir() / "harness/tests/recordings/h100.json").results;
}

TEST(MatrixUnits, GiveTheBitsThatAnH100Gave) {
  const std::vector<Result> recordings = recorded_gemms();
  ASSERT_EQ(recordings.size(), 48U);
  for (const Result& recorded : recordings)
    EXPECT_TRUE(gives(recorded, arithmetic_of(recorded))) << recorded.tactic << " " << recorded.case_line;
}

TEST(MatrixUnits, AreToldFromPlainSumsByTheRecording) {
  std::set<std::string> told_apart;
  for (const Result& recorded : recorded_gemms()) {
    GemmArithmetic plain = arithmetic_of(recorded);
    const std::string unit = std::exchange(plain.unit, "f32_fma");
    if (!gives(recorded, plain)) told_apart.insert(unit);
  }
  EXPECT_THAT(told_apart, ::testing::IsSupersetOf({"sm90", "sm90_wgmma_fp8"}));
}

// The hashes are those of the cuda backend on that H100.
TEST(LayerParts, GiveTheBitsThatAnH100GaveOnlyOnceDescribed) {
  const Params routed = params_from_json_text(
      R"({"act_math": "correct", "x_quant": "rceil", "act_quant": "rceil", "combine": "f32", "epilogue": "w",
          "unit": "sm90", "scaling": "dequantize", "round": "gemm1,act_fn,act,weighted,out"})");
  for (const auto& [line, fields, hash] : std::initializer_list<std::array<const char*, 3>>{
           {"mxfp4 experts=13 hidden=128 intermediate=64 latent=128 latent_norm=true latent_bias=true "
            "load=one "
            "tokens=32 seed=230637 v=1",
            R"({"latent.unit": "sm90", "latent_norm": "divide"})", "152bfdc4f91c2655"},
           {"mxfp4_a8 shared=separate shared_scheme=fp8_block tokens=14 v=1",
            R"({"shared.unit": "sm90_wgmma_fp8", "shared.interval": 128, "shared.scaling": "block_product",
                "shared.x_quant": "aiter_group", "shared.act_quant": "aiter_group"})",
            "e30e6f1043fc475c"}}) {
    const Problem problem = generate(parse_case_line(line)).problem;
    Params whole = routed;
    whole.merge(params_from_json_text(fields));
    const Profile described = profile_from_params(whole);
    EXPECT_TRUE(is_complete(described, problem)) << line;
    EXPECT_EQ(output_hash(problem, run_op(problem, described)), hash);
    EXPECT_EQ(profile_from_params(to_params(described)), described) << line;
    EXPECT_FALSE(is_complete(profile_from_params(routed), problem)) << line;
    EXPECT_NE(output_hash(problem, run_op(problem, profile_from_params(routed))), hash);
  }
}

std::vector<Result> recorded_kernels() {
  return read_run(testing::source_dir() / "harness/tests/recordings/kernels.json").results;
}

bool gives_by(const Result& recorded, const std::string& profile) {
  const Problem problem = generate(parse_case_line(recorded.case_line)).problem;
  return output_hash(problem, run_op(problem, profile_from_params(params_from_json_text(profile)))) ==
         recorded.output_hash;
}

TEST(ProductionKernels, ReplayBitForBit) {
  std::set<std::string> backends;
  for (const Result& recorded : recorded_kernels()) {
    EXPECT_TRUE(gives_by(recorded, recorded.identified.value().profile))
        << recorded.backend << " " << recorded.case_line;
    backends.insert(recorded.backend);
  }
  EXPECT_EQ(backends.size(), 9U);
}

TEST(ProductionKernels, TellEachHabitFromItsTextbookForm) {
  const std::vector<Result> recordings = recorded_kernels();
  for (const auto& [habit, textbook] :
       std::map<std::string, std::string>{{"g*rcp(1+fast_expf(-a))", "g/(1+fast_expf(-a))"},
                                          {"fast_expf", "exp"},
                                          {"tanh_approx", "tanh"},

                                          {"M*rcp(a)", "M/a"},
                                          {"f32/lanes=4", "f32"},
                                          {"/group=64", ""},
                                          {"block_rescaled", "block_product"},
                                          {"blocks=132", "blocks=1"},
                                          {"interleave\":64", "interleave\":0"}}) {
    const auto tells = [&](const Result& recorded) {
      std::string profile = recorded.identified.value().profile;
      const size_t place = profile.find(habit);
      return place != std::string::npos &&
             !gives_by(recorded, profile.replace(place, habit.size(), textbook));
    };
    EXPECT_TRUE(std::ranges::any_of(recordings, tells)) << habit;
  }
}

}  // namespace
}  // namespace moecheck
