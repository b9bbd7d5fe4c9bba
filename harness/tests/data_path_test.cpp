// The expert-parallel data path, from the definitions of docs/expert-parallel.md to the verdicts.
#include <cmath>

#include "cases/generate/case_line.h"
#include "cases/recorded_case.h"
#include "harness/backend/frame.h"
#include "harness/backend/frame_file.h"
#include "harness/bench/work.h"
#include "harness/judge/judge.h"
#include "reference/exchange/kernel_form.h"
#include "reference/exchange/scale_layout.h"
#include "reference/formats/convert.h"
#include "reference/layer/places.h"
#include "reference/ops/ops.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Case case_of(const std::string& line) { return generate(parse_case_line(line)); }

Tensor integers(const Shape& shape, const std::vector<int32_t>& values) {
  return Tensor::from_values(DType::I32, shape, values);
}

Status status_of(const Case& test, const TensorMap& outputs, const Profile& profile = open_profile()) {
  return judge(test, outputs, profile, "cpu").status();
}

// Else a kernel that kept its last result would be timed as fast.
TEST(TimedSamples, ChangeAnInputThatTheKernelReads) {
  for (const std::string line :
       {"bf16 rows=masked load=last", "fp8_block rows=contiguous quantized_x=true",
        "op=combine rows=masked load=last", "op=combine", "op=align top_k=4", "bf16 row_padding=8"}) {
    const Case test = case_of(line);
    const Frame frame(test, {});
    const FrameFile file(frame.file_size(), false);
    frame.write(file.mapping);
    const Params fresh = frame.rotate_first_row(file.mapping, 1);
    const auto changed = frame.violations(file.mapping, false);
    // A row of padding is all poison, and so the same when rotated.
    ASSERT_EQ(changed.size(), 1) << line;
    EXPECT_EQ(changed[0].name, fresh.text("fresh")) << line;
    EXPECT_GE(changed[0].offset, fresh.integer("fresh_offset")) << line;
    frame.rotate_first_row(file.mapping, 0);
    EXPECT_TRUE(frame.violations(file.mapping, false).empty()) << line;
  }
}

TEST(TimedSamples, EndWithACallForWhichTheFirstResultIsWrong) {
  for (const std::string line : {"bf16", "fp8_block rows=contiguous quantized_x=true", "op=combine",
                                 "op=combine rows=masked load=last", "op=align top_k=4", "op=align top_k=1",
                                 "op=activation_quantize fp8_block rows=masked", "op=route",
                                 "op=quantize mxfp4", "op=gemm bf16", "op=activation"}) {
    Case test = case_of(line);
    const TensorMap first = run_op(test.problem, Profile());
    Tensor& data = test.problem.inputs.at(data_input(test.problem.inputs));
    data = with_rotated_ends(data);
    EXPECT_EQ(status_of(test, first), Status::Fail) << line;
    EXPECT_EQ(status_of(test, run_op(test.problem, Profile())), Status::Pass) << line;
  }
}

TEST(RowGrouping, MaskedRowsComeFirstInTheirExpertAmongPoison) {
  const RowGrouping grouping = group_routes({RowForm::Masked}, integers({2, 2}, {2, 0, 2, -1}), 3, 2);
  EXPECT_THAT(grouping.rows, ElementsAre(4, 0, 5, -1));
  EXPECT_THAT(to_integers(grouping.tensors.at("counts")), ElementsAre(1, 0, 2));
  const Tensor rows = spread_rows(grouping, f32_tensor({2, 1}, std::vector{7.0F, 9.0F}), 2);
  EXPECT_EQ(rows.shape(), (Shape{3, 2, 1}));
  const auto is_poison = ::testing::Truly([](float value) { return !(std::abs(value) < 1e6F); });
  EXPECT_THAT(to_floats(rows), ElementsAre(7, is_poison, is_poison, is_poison, 7, 9));
}

TEST(RowGrouping, ContiguousExpertsStartAtMultiplesOfTheAlignment) {
  const RowGrouping grouping = group_routes({RowForm::Contiguous, 2}, integers({2, 2}, {2, 0, 2, -1}), 3, 2);
  EXPECT_THAT(grouping.rows, ElementsAre(2, 0, 3, -1));
  EXPECT_THAT(to_integers(grouping.tensors.at("row_experts")), ElementsAre(0, -1, 2, 2, -1, -1, -1, -1));
}

TEST(ScaleLayout, ColumnsAreTransposedAndPackedWordsHoldFourExponents) {
  const Tensor scales = f32_tensor({2, 5}, std::vector<float>{1, 2, 4, 8, 16, 0.5F, 0.25F, 1, 1, 32});
  EXPECT_THAT(to_floats(lay_out_scales(scales, ScaleLayout::Columns)),
              ElementsAre(1, 0.5F, 2, 0.25F, 4, 1, 8, 1, 16, 32));
  const Tensor packed = lay_out_scales(scales, ScaleLayout::Packed);
  EXPECT_EQ(packed.shape(), (Shape{2, 2}));
  const std::span<const uint32_t> words = packed.values<uint32_t>();
  EXPECT_THAT(std::vector(words.begin(), words.end()), ElementsAre(0x8281807F, 0x7F7F7D7E, 0x83, 0x84));
}

// The hashes of tokens 0 to 3 are 0, 2654435769, 1013904242 and 3668340011.
TEST(Redundant, ATokenPicksItsCopyByHashOrInTurn) {
  for (const auto& [choice, expected] :
       {std::pair("hash", std::vector<int64_t>{2, 2, 1, 1}), {"cycle", {2, 0, 1, 2}}}) {
    Problem problem =
        case_of(fmt::format("bf16 experts=1 top_k=1 redundant=2 replica_choice={}", choice)).problem;
    problem.weights["replicas"] = integers({1, 3}, {2, 0, 1});
    const ExpertLocator locator(layer_spec(problem), problem, 4);
    for (int64_t token = 0; token < 4; ++token)
      EXPECT_EQ(locator.physical(token, 0), expected[token]) << choice;
  }
}

TEST(Dispatch, ItsQuantizerIsNeitherForgivenNorOptional) {
  for (const std::string scheme : {"bf16", "fp8_channel"}) {
    const Case plain = case_of(scheme);
    const Case sent = case_of(scheme + " dispatch=fp8");
    EXPECT_EQ(status_of(sent, run_op(sent.problem, {})), Status::Pass) << scheme;
    EXPECT_EQ(status_of(plain, run_op(sent.problem, {})), Status::Fail) << scheme;
    EXPECT_EQ(status_of(sent, run_op(plain.problem, {})), Status::Fail) << scheme;
  }
}

TEST(Ranks, ASumThatRoundsOnEachRankHasOtherBitsAndIsLegal) {
  const Case test = case_of("bf16 ranks=4 experts=8 top_k=4");
  const Profile once{.round = {RoundingPoint::Out}};
  const Profile on_each{.round = {RoundingPoint::Out, RoundingPoint::Rank}};
  const TensorMap outputs = run_op(test.problem, on_each);
  EXPECT_EQ(judge(test, outputs, on_each, "cpu").outcome.verdict(), Verdict::BitExact);
  EXPECT_EQ(status_of(test, outputs, on_each), Status::Pass);
  EXPECT_EQ(status_of(test, outputs, once), Status::Fail);
  EXPECT_EQ(status_of(test, outputs), Status::Pass);
}

TEST(Align, AnyOrderPassesAndNoOtherPlacement) {
  Case test = case_of("op=align experts=3 top_k=2 tokens=2 alignment=2");
  test.problem.inputs["topk_ids"] = integers({2, 2}, {2, 0, 2, 1});
  const auto status = [&](const std::vector<int32_t>& sorted, const std::vector<int32_t>& blocks,
                          int32_t used) {
    return status_of(test, {{"sorted_routes", integers({8}, sorted)},
                            {"block_experts", integers({4}, blocks)},
                            {"padded_count", integers({1}, {used})}});
  };
  EXPECT_EQ(status({1, 4, 3, 4, 0, 2, 0, 0}, {0, 1, 2, 0}, 6), Status::Pass);
  EXPECT_EQ(status({2, 0, 9, 3, 1, 4, -5, 0}, {2, 1, 0, 77}, 6), Status::Pass);
  EXPECT_EQ(status({1, 1, 3, 4, 0, 2, 0, 0}, {0, 1, 2, 0}, 6), Status::Fail) << "a route twice";
  EXPECT_EQ(status({1, 4, 3, 4, 0, 2, 0, 0}, {1, 0, 2, 0}, 6), Status::Fail) << "in another's block";
  EXPECT_EQ(status({1, 4, 3, 4, 0, 2, 0, 0}, {0, 1, 2, 0}, 4), Status::Fail) << "past the count";
  EXPECT_EQ(status({1, 4, 3, 4, 0, 2, 0, 0}, {0, 1, 2, 0}, 7), Status::Fail) << "not whole blocks";
}

TEST(Roofline, CountsTheRealRowsAlone) {
  const auto work_of = [](const std::string& keys) {
    const Case test =
        case_of("bf16 experts=2 top_k=2 hidden=64 intermediate=32 tokens=5 rows=masked " + keys);
    return count_work(test.problem, {});
  };
  EXPECT_EQ(work_of("").flops, 6 * 5 * 2 * 64 * 32);
  EXPECT_EQ(work_of("capacity=256").flops, work_of("").flops);
  EXPECT_EQ(work_of("capacity=256").bytes, work_of("").bytes);
}

TEST(DataPath, CasesSurviveTheirFiles) {
  const testing::TemporaryFolder folder;
  for (const char* line :
       {"fp8_block rows=masked quantized_x=true scale_layout=packed expected_rows=3",
        "bf16 dispatch=fp8 redundant=3 ep=2", "op=align ep=2",
        "op=activation_quantize fp8_block rows=contiguous scale_layout=columns", "op=combine rows=masked"}) {
    const Case test = case_of(line);
    write_case_file(folder / "case", test, {});
    const Case read = read_case_file(folder / "case");
    EXPECT_EQ(kernel_params(read.problem), kernel_params(test.problem)) << line;
    EXPECT_TRUE(kernel_inputs(read.problem) == kernel_inputs(test.problem)) << line;
    EXPECT_TRUE(run_op(read.problem, {}) == run_op(test.problem, {})) << line;
  }
}

TEST(DataPath, WhatCannotBeIsRefusedByName) {
  EXPECT_REFUSED(case_of("bf16 quantized_x=true"), "quantized_x");
  EXPECT_REFUSED(case_of("fp8_channel quantized_x=true scale_layout=packed"), "scale_layout");
  EXPECT_REFUSED(case_of("bf16 rows=masked shared=separate"), "shared=none");
  EXPECT_REFUSED(case_of("fp8_tensor rank_scales=own"), "rank");
}

TEST(DataPath, IsNeverSentToABackendThatDoesNotDeclareIt) {
  const testing::TemporaryFolder folder;
  const testing::CommandResult result =
      testing::run_moecheck({"check", "--backend", testing::build_dir() / "tests/plugins/example.so",
                             "--suite", "dispatch", "--out", folder / "run"});
  EXPECT_EQ(result.exit_code, 3) << result.out << result.err;
  EXPECT_THAT(result.out, HasSubstr("0 passed, 0 failed"));
}

TEST(DispatchSuite, PassesOnTheCpuBackend) {
  const testing::TemporaryFolder folder;
  const testing::CommandResult result =
      testing::run_moecheck({"check", "--backend", "cpu", "--suite", "dispatch", "--out", folder / "run"});
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
  EXPECT_THAT(result.out, HasSubstr("0 failed, 0 unsupported, 0 skipped"));
}

TEST(DispatchSuite, CatchesEveryFaultOfThePath) {
  const testing::CommandResult result =
      testing::run_moecheck({"selftest", "--fault", "dispatch", "--suite", "dispatch,ranks"});
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
  EXPECT_THAT(result.out, HasSubstr("15 of 15 caught"));
}

}  // namespace
}  // namespace moecheck
