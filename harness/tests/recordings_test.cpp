// Holds the matrix units to what an H100 computed. docs/matrix-units.md says how the recording is made.
#include <gmock/gmock.h>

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

}  // namespace
}  // namespace moecheck
