#include "harness/verify/verify.h"

#include <cmath>

#include "cases/files/atomic_file.h"
#include "cases/files/find_cases.h"
#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "harness/tests/support/outside_ops.h"
#include "harness/verify/match.h"
#include "reference/formats/convert.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

Tensor floats(const std::vector<float>& values) { return f32_tensor({1, std::ssize(values)}, values); }
Tensor float_bits(const std::vector<uint32_t>& bits) {
  return Tensor::from_values(DType::F32, {1, std::ssize(bits)}, bits);
}
Tensor bytes(const std::vector<uint8_t>& values) {
  return Tensor::from_values(DType::U8, {std::ssize(values)}, values);
}
Tensor ids(const std::vector<int32_t>& values) {
  return Tensor::from_values(DType::I32, {1, std::ssize(values)}, values);
}

const Params kBits{{"rule", "bits"}};
const Params kBitsAnyNan{{"rule", "bits"}, {"nan", "any"}};
const Params kRelL2{{"rule", "rel_l2"}, {"tensor", "out"}, {"limit", 1e-3}};

std::string compare(const Params& match, const TensorMap& expected, const TensorMap& actual,
                    const Params& params = {}) {
  return find_mismatch({match, params, expected}, actual).value_or("match");
}
std::string compare_out(const Params& match, const Tensor& expected, const Tensor& actual) {
  return compare(match, {{"out", expected}}, {{"out", actual}});
}

TEST(MatchBits, NamesAFlippedBit) {
  EXPECT_EQ(compare_out(kBits, floats({1, 12}), floats({1, 12})), "match");
  EXPECT_EQ(compare_out(kBits, floats({1, 12}), float_bits({0x3F800000, 0x41400001})),
            "out[0,1]: expected 0x41400000 (12), got 0x41400001 (12.000001); 1 of 2 elements differ");
}

TEST(MatchBits, TellsZerosApart) {
  EXPECT_THAT(compare_out(kBitsAnyNan, floats({0.0F}), floats({-0.0F})), HasSubstr("got 0x80000000 (-0)"));
}

TEST(MatchBits, TakesAnotherNanOnlyIfTheFileSaysSo) {
  EXPECT_NE(compare_out(kBits, float_bits({0x7FFFFFFF}), float_bits({0x7FC00000})), "match");
  EXPECT_EQ(compare_out(kBitsAnyNan, float_bits({0x7FFFFFFF}), float_bits({0xFFC00000})), "match");
  EXPECT_NE(compare_out(kBitsAnyNan, floats({NAN}), floats({INFINITY})), "match");
  EXPECT_NE(compare_out(kBitsAnyNan, floats({1}), floats({NAN})), "match");
}

TEST(MatchBits, ReadsCodesButNotScalesInTheFilesFormat) {
  const Params e4m3{{"format", "e4m3fn"}};
  EXPECT_EQ(compare(kBitsAnyNan, {{"q", bytes({0x7F})}}, {{"q", bytes({0xFF})}}, e4m3), "match");
  EXPECT_THAT(compare(kBitsAnyNan, {{"q", bytes({0x7F})}}, {{"q", bytes({0x7E})}}, e4m3),
              HasSubstr("0x7E (448)"));
  EXPECT_NE(compare(kBitsAnyNan, {{"scale", bytes({0x7F})}}, {{"scale", bytes({0xFF})}}, e4m3), "match");
}

TEST(MatchBits, NeedsEveryOutputInItsShapeAndType) {
  EXPECT_THAT(compare(kBits, {{"a", bytes({1})}, {"b", bytes({1})}}, {{"a", bytes({1})}}),
              HasSubstr("b: the reference gives no such output"));
  EXPECT_THAT(compare_out(kBits, floats({1, 2}), floats({1, 2}).reshaped({2, 1})),
              HasSubstr("[1,2], got [2,1]"));
  EXPECT_THAT(compare_out(kBits, floats({0}), ids({0})), HasSubstr("expected F32, got I32"));
}

TEST(MatchBits, IgnoresOnlyWhatTheMaskLeavesUndefined) {
  const TensorMap expected{{"out", bytes({1, 0})}, {"out_defined", bytes({1, 0})}};
  EXPECT_EQ(compare(kBits, expected, {{"out", bytes({1, 9})}}), "match");
  EXPECT_NE(compare(kBits, expected, {{"out", bytes({9, 0})}}), "match");
}

TEST(MatchRoute, SortsOnlyUnorderedRows) {
  const Params rule{{"rule", "route"}, {"rtol", 1e-6}};
  const TensorMap expected{{"topk_ids", ids({2, 5})}, {"topk_weights", floats({0.25, 0.75})}};
  const TensorMap swapped{{"topk_ids", ids({5, 2})}, {"topk_weights", floats({0.75, 0.25})}};
  const TensorMap crossed{{"topk_ids", ids({5, 2})}, {"topk_weights", floats({0.25, 0.75})}};
  EXPECT_EQ(compare(rule, expected, swapped, {{"ordered", false}}), "match");
  EXPECT_THAT(compare(rule, expected, swapped, {{"ordered", true}}), HasSubstr("topk_ids[0,0]"));
  EXPECT_THAT(compare(rule, expected, crossed, {{"ordered", false}}), HasSubstr("topk_weights[0,0]"));
}

TEST(MatchRoute, BoundsTheWeights) {
  const auto with_weight = [](const Params& rule, float weight) {
    return compare(rule, {{"topk_ids", ids({1})}, {"topk_weights", floats({1})}},
                   {{"topk_ids", ids({1})}, {"topk_weights", floats({weight})}});
  };
  const Params relative{{"rule", "route"}, {"rtol", 1e-3}};
  const Params steps{{"rule", "route"}, {"bf16_steps", 1.0}};
  EXPECT_EQ(with_weight(relative, 1.0009F), "match");
  EXPECT_NE(with_weight(relative, 1.0011F), "match");
  EXPECT_NE(with_weight(relative, NAN), "match");
  EXPECT_EQ(with_weight(steps, 1 + 0x1p-7F), "match");
  EXPECT_NE(with_weight(steps, 1 + 0x1p-6F), "match");
}

TEST(MatchRelL2, FailsOnDistanceNanAndZeros) {
  EXPECT_EQ(compare_out(kRelL2, floats({3, 4}), floats({3, 4.004F})), "match");
  EXPECT_THAT(compare_out(kRelL2, floats({3, 4}), floats({3, 4.006F})), HasSubstr("farthest is out[0,1]"));
  EXPECT_NE(compare_out(kRelL2, floats({3, 4}), floats({NAN, 4})), "match");
  EXPECT_NE(compare_out(kRelL2, floats({3, 4}), floats({0, 0})), "match");
  EXPECT_NE(compare_out(kRelL2, floats({0, 0}), floats({0, 1e-30F})), "match");
  EXPECT_NE(compare_out(kRelL2, floats({INFINITY, 4}), floats({INFINITY, 5})), "match");
}

TEST(MatchCheckpoint, BoundsEachElementByTheLargest) {
  const auto with = [](const char* name, const Tensor& tensor) {
    const TensorMap expected{
        {"topk_ids", ids({0, 1})}, {"topk_weights", floats({0.5, 0.5})}, {"output_f32", floats({-100, 0})}};
    TensorMap actual = expected;
    actual[name] = tensor;
    return compare({{"rule", "checkpoint"}, {"limit", 1e-3}}, expected, actual);
  };
  EXPECT_EQ(with("output_f32", floats({-100, 0.09F})), "match");
  EXPECT_THAT(with("output_f32", floats({-100, 0.11F})), HasSubstr("output_f32[0,1]"));
  EXPECT_NE(with("output_f32", floats({-100, NAN})), "match");
  EXPECT_EQ(with("topk_ids", ids({1, 0})), "match");
  EXPECT_THAT(with("topk_ids", ids({0, 2})), HasSubstr("topk_ids[0,1]"));
  EXPECT_THAT(with("topk_weights", floats({0.5, 0.51F})), HasSubstr("topk_weights[0,1]"));
}

TEST(Match, RefusesRulesThatWouldCheckNothing) {
  const Tensor one = floats({1});
  EXPECT_REFUSED(compare_out({{"rule", "bitz"}}, one, one), "did you mean 'bits'");
  EXPECT_REFUSED(compare_out({{"rule", "bits"}, {"rtol", 1.0}}, one, one), "unknown match key 'rtol'");
  EXPECT_REFUSED(compare_out({{"rule", "rel_l2"}, {"tensor", "out"}, {"limit", HUGE_VAL}}, one, one),
                 "finite");
  EXPECT_REFUSED(compare(kRelL2, {{"other", one}}, {{"out", one}}), "not one of its outputs");
  EXPECT_REFUSED(compare(kBits, {}, {}), "nothing can be checked");
  EXPECT_REFUSED(compare(kBits, {{"out", bytes({1})}, {"out_defined", bytes({0})}}, {}),
                 "nothing can be checked");
}

class Verify : public ::testing::Test {
 protected:
  // The larger of two logits, weighted by itself.
  fs::path write(const fs::path& name, float weight, const Metadata& changes = {}) const {
    Metadata metadata = changes;
    metadata.insert({{"op", "route"},
                     {"params", R"({"top_k": 1, "score": "none"})"},
                     {"outputs", R"(["topk_ids", "topk_weights"])"},
                     {"match", R"({"rule": "bits"})"}});
    fs::create_directories((folder / name).parent_path());
    write_safetensors(
        folder / name,
        {{"logits", floats({1, 2})}, {"topk_ids", ids({1})}, {"topk_weights", floats({weight})}}, metadata);
    return folder / name;
  }

  ExitCode verify(const std::vector<fs::path>& paths, const std::vector<VectorOp>& ops = vector_ops()) {
    ::testing::internal::CaptureStdout();
    ::testing::internal::CaptureStderr();
    const ExitCode code = run_verify(paths, ops);
    output = ::testing::internal::GetCapturedStderr();
    output += ::testing::internal::GetCapturedStdout();
    return code;
  }

  testing::TemporaryFolder folder;
  std::string output;
};

TEST_F(Verify, WalksFoldersOnce) {
  write("a.safetensors", 2);
  write("données à part/b.safetensors", 2);
  write_file_atomically(folder / "README.md", "not a vector");
  fs::create_directory_symlink(folder.path(), folder / "loop");
  EXPECT_EQ(verify({folder.path()}), ExitCode::Passed);
  EXPECT_THAT(output, HasSubstr("2 passed, 0 failed"));
}

TEST_F(Verify, NamesTheFileAndTheElementOfAMismatch) {
  EXPECT_EQ(verify({write("wrong.safetensors", 3)}), ExitCode::Failed);
  EXPECT_THAT(
      output,
      HasSubstr("wrong.safetensors\n  topk_weights[0,0]: expected 0x40400000 (3), got 0x40000000 (2)"));
}

TEST_F(Verify, GoesOnAfterFilesThatItCannotJudge) {
  write("1.safetensors", 2, {{"op", "reroute"}});
  write("2.safetensors", 2, {{"match", R"({"rule": "close"})"}});
  write("3.safetensors", 2, {{"match", "{}"}});
  write("4.safetensors", 2, {{"outputs", R"(["missing"])"}});
  write("5.safetensors", 2, {{"op", "reroute"}, {"match", R"({"rule": "refused"})"}});
  write_file_atomically(folder / "6.safetensors", "cut");
  write("7.safetensors", 2);
  EXPECT_EQ(verify({folder.path(), folder / "absent"}), ExitCode::BadInput);
  EXPECT_THAT(output, HasSubstr("unknown op 'reroute'"));
  EXPECT_THAT(output, HasSubstr("1 passed, 0 failed, 7 could not be checked"));
}

TEST_F(Verify, PassesARefusalOnlyWhereOneIsExpected) {
  const Metadata::value_type refused{"match", R"({"rule": "refused"})"};
  const Metadata::value_type impossible{"params", R"({"top_k": 3, "score": "none"})"};
  EXPECT_EQ(verify({write("a.safetensors", 2, {refused, impossible})}), ExitCode::Passed);
  EXPECT_EQ(verify({write("b.safetensors", 2, {refused})}), ExitCode::Failed);
  EXPECT_EQ(verify({write("c.safetensors", 2, {impossible})}), ExitCode::BadInput);
}

TEST_F(Verify, IsNotGreenWithoutFiles) {
  fs::create_directory(folder / "empty");
  EXPECT_EQ(verify({folder / "empty"}), ExitCode::NothingChecked);
  EXPECT_EQ(verify({folder / "empty", write("a.safetensors", 2)}), ExitCode::NothingChecked);
}

TEST_F(Verify, NeedsACheckpointsExpectedFile) {
  write_file_atomically(folder / "config.json", "{}");
  EXPECT_EQ(verify({folder.path()}), ExitCode::BadInput);
  EXPECT_THAT(output, HasSubstr("has no expected.safetensors"));
}

TEST_F(Verify, TakesThePartsOfALayer) {
  for (const char* line : {"op=quantize fp8_block", "op=gemm int8", "op=activation", "op=layout"}) {
    const Problem problem = generate(parse_case_line(line)).problem;
    TensorMap tensors = run_op(problem, {});
    Json outputs;
    for (const auto& [name, tensor] : tensors) outputs.push_back(name);
    Tensor changed = tensors.begin()->second;
    tensors.merge(all_tensors(problem));
    for (const ExitCode code : {ExitCode::Passed, ExitCode::Failed}) {
      write_safetensors(folder / "a.safetensors", tensors,
                        {{"op", kOpNames.name(op_of(problem))},
                         {"params", to_json_text(to_params(problem))},
                         {"outputs", to_json_text(outputs)},
                         {"match", R"({"rule": "bits"})"}});
      EXPECT_EQ(verify({folder.path()}), code) << line << output;
      changed.mutable_bytes()[0] ^= std::byte{1};
    }
  }
}

// That one is from an older MMA-Sim. In 7 outputs a product overflows against an infinity of the other sign,
// for which it has that infinity, where release 2.1.1 and the reference have NaN.
TEST_F(Verify, PassesEveryVectorButOneThatIsOutdated) {
  SKIP_WITHOUT_VECTORS();
  int64_t cases = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(testing::vectors_dir())) {
    const bool is_model =
        fs::exists(entry.path().parent_path() / "config.json") && entry.path().stem() != "expected";
    if (entry.path().extension() == ".safetensors" && !is_model) ++cases;
  }
  std::vector<VectorOp> ops;
  for (const std::vector<VectorOp>& table :
       {quantization_vector_ops(), layout_vector_ops(), matrix_unit_vector_ops(), vector_ops()})
    ops.insert(ops.end(), table.begin(), table.end());
  EXPECT_EQ(verify({testing::vectors_dir()}, ops), ExitCode::Failed);
  EXPECT_TRUE(output.ends_with(fmt::format("\n{} passed, 1 failed, 0 could not be checked\n", cases - 1)))
      << output;
  EXPECT_THAT(output, HasSubstr("sim_cdna3_bf16.safetensors\n"));
  EXPECT_THAT(output, HasSubstr("(-inf), got 0x7FFFFFFF (nan); 7 of 384 elements differ"));
}

TEST_F(Verify, FailsARecordedKernelWithOneBitFlipped) {
  SKIP_WITHOUT_VECTORS();
  TensorFile file = read_safetensors(find_cases(testing::vectors_dir() / "kernels").at(0));
  Tensor& out = file.tensors.at("out") = file.tensors.at("out").clone();
  out.mutable_values<uint16_t>()[out.dim(1) + 5] ^= 1;
  write_safetensors(folder / "flipped.safetensors", file.tensors, file.metadata);
  EXPECT_EQ(verify({folder.path()}), ExitCode::Failed);
  EXPECT_THAT(output, HasSubstr("out[1,5]: expected 0x"));
}

}  // namespace
}  // namespace moecheck
