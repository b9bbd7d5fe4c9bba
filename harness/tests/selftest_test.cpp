#include <gtest/gtest.h>

#include <algorithm>

#include "backends/faulty/kernel.h"
#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/generate/case_line.h"
#include "harness/diagnose/known_fault.h"
#include "harness/judge/judge.h"
#include "reference/formats/convert.h"
#include "reports/failure_text.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

Case case_of(const std::string& line) { return generate(parse_case_line(line)); }

TensorMap faulty_outputs(const Case& test, std::string_view fault) {
  return faulty::run_kernel(find_by_name(faulty::all_faults(), fault, "fault"), faulty::Call(test.problem));
}

std::string name_failure(const Case& test, const TensorMap& outputs) {
  Examination examination{.profile = open_profile(), .outputs = outputs};
  examination.judgement = judge(test, outputs, examination.profile, "");
  EXPECT_EQ(examination.judgement.status(), Status::Fail) << test.line;
  return failure_words({.known_fault = known_fault(test, examination)}).known_fault;
}

TensorMap times(const TensorMap& outputs, float gain) {
  const Tensor& out = outputs.at("out");
  std::vector<float> values = to_floats(out);
  for (float& value : values) value *= gain;
  return {{"out", encode_all(float_format(out.dtype()), out.shape(), values)}};
}

// Runs selftest on a suite of these lines, with its JSON in `folder`.
testing::CommandResult run_selftest_on(const testing::TemporaryFolder& folder, const std::string& lines,
                                       std::vector<std::string> options) {
  const std::filesystem::path suite = folder.path() / "suite.json";
  write_file_atomically(suite, R"({"format": 1, "cases": [)" + lines + "]}");
  options.insert(options.begin(), {"selftest", "--suite", suite.string(), "--out", folder.path().string()});
  return testing::run_moecheck(options);
}

TEST(Faulty, FortyFaultsShipped) {
  EXPECT_EQ(std::ranges::count(faulty::all_faults(), true, &faulty::Fault::shipped), 40);
}

TEST(Selftest, SmokeCatchesTheMutationsOfAScheme) {
  const testing::TemporaryFolder folder;
  const testing::CommandResult result =
      testing::run_moecheck({"selftest", "--mutations", "--scheme", "fp8_block", "--fault", "precision",
                             "--out", folder.path().string()});
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
  int64_t named = 0;
  int64_t right = 0;
  const Json card = read_json_file(folder.path() / "selftest.json");
  for (const Json& mutant : card.at("faults")) {
    EXPECT_EQ(mutant.at("caught"), true) << mutant.at("name");
    if (mutant.at("stage") != "mutation") continue;
    const faulty::Fault& fault =
        find_by_name(faulty::mutations(), mutant.at("name").get<std::string>(), "mutation");
    ++named;
    for (const Culprit culprit : all_values(Culprit{}))
      right += mutant.at("named") == name_of(culprit) && includes(culprit, fault.culprit) ? 1 : 0;
  }
  EXPECT_GE(named, 55);
  EXPECT_GE(10 * right, 9 * named) << result.out;
}

TEST(Faulty, WithoutAFaultItHasTheBitsOfItsProfile) {
  for (const char* line :
       {"fp8_tensor weight_on=input shared=fused ep=2 ep_rank=1", "nvfp4 unsummed=true load=no_expert",
        "fp16 routing=deepseek-v3 experts=16 shared=gated", "op=quantize fp8_tensor", "op=gemm mxfp4"}) {
    const Case test = case_of(std::string(line) + " hidden=64 tokens=5");
    const faulty::Call call(test.problem);
    EXPECT_TRUE(faulty::run_kernel(faulty::controls().front(), call) == run_op(test.problem, call.profile))
        << line;
  }
}

TEST(KnownFault, NamesTheFaultBehindAnotherKernelsOutput) {
  // The exact reference, with rounding points of its own, on a misread problem.
  const Case test = case_of("fp8_block limit=3 experts=4 tokens=8");
  Problem misread = test.problem;
  layer_spec(misread).activation.limit.reset();
  EXPECT_EQ(name_failure(test, run_op(misread, {})),
            "routed experts ignore the activation's limit (clamp-dropped)");
}

TEST(KnownFault, NamesFaultsOfEveryOp) {
  for (const auto& [line, fault] : std::vector<std::pair<std::string, std::string>>{
           {"bf16 experts=4 tokens=4 data=lattice", "gate-up-swapped"},
           {"op=route routing=deepseek-v3 experts=64", "group-score-max"},
           {"op=quantize mxfp4 data=ties", "e2m1-ties-away"},
           {"op=gemm mxfp4 data=lattice", "nibbles-swapped"},
           {"op=activation activation=situ", "act-falls-to-silu"},
           {"op=layout bf16 experts=2 intermediate=48 layout=padded_128", "w13-end-pad"}}) {
    const Case test = case_of(line);
    EXPECT_TRUE(name_failure(test, faulty_outputs(test, fault)).ends_with("(" + fault + ")")) << line;
  }
}

TEST(KnownFault, BlamesNoneForZerosGarbageOrAnotherGain) {
  // Subtracting the last rank's offset twice gives nothing but zeros too.
  const Case rank = case_of("bf16 ep=2 ep_rank=1 hidden=64 tokens=8");
  EXPECT_EQ(name_failure(rank, faulty_outputs(rank, "ep-offset-twice")), "");

  const std::string line = "bf16 routing=kimi-k2 hidden=64 tokens=8";
  const Case test = case_of(line);
  const TensorMap right = run_op(test.problem, {});
  EXPECT_EQ(name_failure(test, run_op(case_of(line + " seed=1").problem, {})), "");
  EXPECT_EQ(name_failure(test, times(right, 2.5F)), "");
  EXPECT_TRUE(name_failure(test, times(right, 2.827F)).ends_with("(route-scale-twice)"));
}

TEST(Selftest, SmokeCatchesASample) {
  const testing::CommandResult result =
      testing::run_moecheck({"selftest", "--suite", "smoke", "--fault",
                             "renorm-zero-sum,logits-stride-ignored,softmax-bias-early"});
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
  EXPECT_NE(result.out.find("3 of 3 caught  3 by smoke"), std::string::npos) << result.out;
}

TEST(Selftest, AMissFailsUnlessEnoughAreCaught) {
  const testing::TemporaryFolder folder;
  const std::string lines =
      R"("bf16 experts=2 hidden=4096 intermediate=32 tokens=1 data=lattice", "bf16 routing=kimi-k2 hidden=64 tokens=2")";
  std::vector<std::string> options{"--fault", "renorm-zero-sum,splitk-no-zero,row-offset-int32"};
  options.insert(options.end(), {"--at-least", "2"});
  const testing::CommandResult result = run_selftest_on(folder, lines, options);
  EXPECT_EQ(result.exit_code, 1) << result.out << result.err;

  const Json card = read_json_file(folder.path() / "selftest.json");
  EXPECT_EQ(card.at("caught"), 1);
  const Json& faults = card.at("faults");
  ASSERT_EQ(faults.size(), 3U);
  EXPECT_EQ(faults[0].at("cases_run"), 1);
  EXPECT_EQ(faults[1].at("cases_run"), 0);
  EXPECT_EQ(faults[2].at("result").at("verdict"), "lattice");

  EXPECT_EQ(run_selftest_on(folder, lines, {"--fault", "row-offset-int32"}).exit_code, 1);
  EXPECT_EQ(read_json_file(folder.path() / "earlier/1-selftest.json").at("faults").size(), 3U);
}

TEST(Selftest, AMistypedFaultIsRefused) {
  const testing::CommandResult result = testing::run_moecheck({"selftest", "--fault", "gate-up-swaped"});
  EXPECT_EQ(result.exit_code, 2);
  EXPECT_NE(result.err.find("gate-up-swapped"), std::string::npos) << result.err;
}

}  // namespace
}  // namespace moecheck
