// One diagnosis for each bug, as a user meets it: on a black box that shows only `out`.
#include <gmock/gmock.h>

#include "cases/files/atomic_file.h"
#include "harness/diagnose/conditions.h"
#include "reports/cause_text.h"
#include "reports/failure_text.h"
#include "reports/results_json.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;
using Words = std::vector<std::string>;

struct Diagnosed : testing::CommandResult {
  fs::path folder;
  StoredRun run;

  const Failure& example() const { return *run.results.at(run.groups.at(0).example).failure(); }
};

class OneBug : public ::testing::Test {
 protected:
  Diagnosed run(const std::string& command, const std::string& fault, Words arguments) {
    const fs::path out = folder_ / std::to_string(++runs_);
    arguments.insert(arguments.begin(),
                     {command, "--backend", "faulty", "--tactic", fault, "--out", out, "--shrink", "0"});
    Diagnosed outcome{testing::run_moecheck(arguments), out};
    outcome.run = parse_results(read_text_file(out / "results.json"));
    return outcome;
  }

  // Through a shell, as it would be pasted.
  static int replay(const Failure& failure) {
    return testing::run_command(
               {"sh", "-c",
                fmt::format("PATH={}:$PATH; {}", testing::build_dir().string(), replay_text(failure.replay))})
        .exit_code;
  }

  // Three schemes at several sizes, with and without options.
  std::string mixed_suite() {
    const fs::path file = folder_ / "suite.json";
    write_file_atomically(file, R"({"format": 1, "groups": [{"properties": "cheap", "cases": [[
        ["bf16", "fp8_block", "nvfp4"], "experts=2", ["hidden=384 intermediate=256", "hidden=384"],
        ["tokens=5", "tokens=32", "tokens=75", "tokens=150 top_k=1", "tokens=70 expert_bias=true", "tokens=90 row_padding=8"],
        {"data": ["dense", "lattice"]}]]}]})");
    return file;
  }

  testing::TemporaryFolder folder_;
  int runs_ = 0;
};

TEST_F(OneBug, EachBugIsOneGroupWithItsStage) {
  for (const auto& [fault, culprit] :
       std::vector<std::pair<std::string, Culprit>>{{"tile-count-floor", Culprit::Dispatch},
                                                    {"x-scale-tile-offset", Culprit::X},
                                                    {"last-token-weakened", Culprit::Dispatch},
                                                    {"x-global-scale-dropped", Culprit::X},
                                                    {"accumulator-16bit", Culprit::Gemm1}}) {
    const Diagnosed found = run("check", fault, {"--suite", mixed_suite()});
    ASSERT_EQ(found.run.groups.size(), 1) << found.out;
    EXPECT_EQ(found.run.groups[0].culprit, culprit) << found.out;
    EXPECT_GT(found.run.groups[0].failures, 5) << fault;
    EXPECT_THAT(found.out, HasSubstr(culprit_text(culprit)));
    EXPECT_THAT(found.out, Not(HasSubstr("periodic")));
    for (const Result& result : found.run.results) {
      const std::string named = result.failed() ? failure_words(*result.failure()).known_fault : "";
      EXPECT_TRUE(named.empty() || named.ends_with("(" + fault + ")")) << named;
    }
  }
}

TEST_F(OneBug, SaysWhatSeparatesFailingCasesFromPassingOnes) {
  const Diagnosed found =
      run("check", "w2-scale-strides", {"--suite", mixed_suite(), "--scheme", "fp8_block"});
  ASSERT_EQ(found.run.groups.size(), 1) << found.out;
  EXPECT_EQ(found.run.groups[0].culprit, Culprit::W2Scales);
  EXPECT_THAT(found.out, HasSubstr("only with more than one column block of scales in W2"));
}

TEST_F(OneBug, ALostRouteIsBlamedOnTheSum) {
  const testing::CommandResult found =
      testing::run_moecheck({"check", "--backend", testing::build_dir() / "tests/plugins/flawed.so",
                             "--tactic", "first_route_only", "--shrink", "0", "bf16 tokens=9"});
  EXPECT_THAT(found.out, HasSubstr("the sum over routes"));
}

TEST(Conditions, NeedMoreEvidenceThanChanceGives) {
  std::vector<CaseLine> failing;
  std::vector<CaseLine> passing;
  for (const char* scheme : {"bf16", "mxfp8", "int8"}) {
    for (const int tokens : {1,   2,   3,   7,   9,   16,   33,   64,   100,  200,  300,  512,
                             513, 520, 555, 600, 700, 1024, 1100, 1500, 2000, 4097, 5000, 9000}) {
      const CaseLine line = parse_case_line(fmt::format("{} tokens={}", scheme, tokens));
      (line.scheme.name == "mxfp8" && tokens > 512 ? failing : passing).push_back(line);
    }
  }
  const Separation found = separate(failing, passing);
  EXPECT_EQ(conditions_text(
                {.failures = std::ssize(failing), .conditions = found.conditions, .passes = found.passes}),
            "only mxfp8 with tokens > 512: all such cases fail");
  EXPECT_TRUE(separate(std::span(failing).first(2), passing).conditions.empty());
}

TEST_F(OneBug, ARaceIsCalledIntermittentWithItsRate) {
  const std::string line = "bf16 hidden=32 intermediate=32 tokens=2048";
  for (const Words& command : {Words{"check"}, Words{"bench", "--samples", "64"}}) {
    Words arguments(command.begin() + 1, command.end());
    arguments.push_back(line);
    const Diagnosed found = run(command.front(), "large-batch-race", arguments);
    ASSERT_EQ(found.run.groups.size(), 1) << found.out;
    EXPECT_EQ(found.example().culprit, Culprit::Intermittent);
    const Recurrence rate = found.example().recurrence.value();
    EXPECT_NEAR(static_cast<double>(rate.wrong) / static_cast<double>(rate.calls), 0.15, 0.1);
    EXPECT_EQ(found.example().replay.trial, ReplayTrial::Failed);
  }
}

TEST_F(OneBug, AReplayIncludesTheEarlierCaseThatItNeeds) {
  const Diagnosed found = run("check", "shuffle-cached-by-shape",
                              {"bf16 tokens=3", "nvfp4 intermediate=128", "int8 tokens=3", "fp16 tokens=3",
                               "mxfp4 tokens=2", "mxfp8 tokens=2", "nvfp4 gated=false intermediate=256"});
  ASSERT_EQ(found.run.groups.size(), 1) << found.out;
  const Failure& failure = found.example();
  EXPECT_EQ(failure.culprit, Culprit::EarlierCalls);
  EXPECT_THAT(failure.replay.command,
              ::testing::AllOf(HasSubstr("'nvfp4 "), Not(HasSubstr("int8")), Not(HasSubstr("mxfp"))));
  EXPECT_EQ(replay(failure), 1);
}

TEST_F(OneBug, PropertiesCatchStaleWeightsAndTheDefaultStream) {
  EXPECT_EQ(run("check", "default-stream", {"bf16 tokens=5"}).example().property, "side-stream");
  const Diagnosed control = run("check", "none", {"bf16 tokens=5"});
  EXPECT_THAT(control.run.results.at(0).checks,
              ::testing::IsSupersetOf({"soak", "side-stream", "weights-rewritten"}));
  EXPECT_EQ(run("check", "weights-cached-by-address", {"bf16 tokens=5"}).exit_code, 1);
}

TEST_F(OneBug, ABrokenPropertysFileHoldsTheWrongCall) {
  const Diagnosed found =
      run("check", "tile-count-floor", {"bf16 experts=2 hidden=64 intermediate=32 tokens=16"});
  ASSERT_EQ(found.example().property, "larger-batch") << found.out;
  EXPECT_EQ(testing::run_moecheck({"check", "--backend", "recorded", found.example().replay.file}).exit_code,
            1);
  EXPECT_EQ(replay(found.example()), 1);
}

TEST_F(OneBug, BringupPointsToTheAccumulator) {
  const Diagnosed found = run("check", "accumulator-16bit", {"--suite", "bringup", "--scheme", "bf16"});
  EXPECT_THAT(found.out, HasSubstr("is 'one GEMM'. Start with its cause, GEMM1"));
}

TEST_F(OneBug, OneEntryExcusesAGroupAndNoOtherBug) {
  const Words cases{"--suite", mixed_suite(), "--scheme", "bf16"};
  const Diagnosed broken = run("check", "tile-count-floor", cases);
  const std::string known = folder_ / "known.json";
  write_file_atomically(
      known, "// ours\n{\"failures\": [{\"reason\": \"old\", \"backend\": \"other\", \"max_error\": 1}]}");
  const Words excuse{"excuse", broken.folder, "--reason", "tiles \"round\" down", "--known", known};
  EXPECT_EQ(testing::run_moecheck(excuse).exit_code, 0);
  EXPECT_EQ(testing::run_moecheck(excuse).exit_code, 0);
  EXPECT_EQ(std::ranges::count(read_text_file(known), '\n'), 4) << "the old entry and one new one";
  EXPECT_THAT(read_text_file(folder_ / "earlier/1-known.json"), HasSubstr("// ours"));
  const auto gate = [&](const fs::path& judged) {
    return testing::run_moecheck({"gate", broken.folder, judged, "--known", known});
  };
  EXPECT_EQ(gate(broken.folder).exit_code, 0) << gate(broken.folder).out;

  // Another bug under the same name.
  StoredRun other = run("check", "hard-swish", cases).run;
  for (Result& result : other.results) result.tactic = "tile-count-floor";
  write_file_atomically(folder_ / "other.json", results_json(other));
  EXPECT_THAT(gate(folder_ / "other.json").out, HasSubstr("not the known"));

  EXPECT_THAT(
      testing::run_moecheck({"excuse", broken.folder, "--group", "2", "--reason", "r", "--known", known}).err,
      HasSubstr("no group 2"));
}

}  // namespace
}  // namespace moecheck
