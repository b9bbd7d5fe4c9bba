// A run is green only for what it really checked, and a failure is known again by its values.
#include <gmock/gmock.h>

#include "cases/files/atomic_file.h"
#include "cases/generate/case_line.h"
#include "cases/recorded_case.h"
#include "harness/store/run_file.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using testing::CommandResult;
using ::testing::HasSubstr;
using ::testing::Not;

// Scripts run in a folder of their own. `flawed TACTIC ARGUMENT...` checks the plug-in of that name.
class Script : public ::testing::Test {
 protected:
  CommandResult shell(const std::string& script) const {
    const std::string prelude =
        R"(PATH=$0:$PATH plugins=$0/tests/plugins source=$1 small='bf16 hidden=64 intermediate=32 tokens=9'
           flawed() { moecheck check --backend "$plugins/flawed.so" --shrink 0 --threads 1 --tactic "$@"; }
           )";
    return testing::run_command({"bash", "-c", prelude + script, testing::build_dir(), testing::source_dir()},
                                {.directory = folder_.path()});
  }

  // Returns what it printed.
  std::string expect_exit(int code, const std::string& script) const {
    const CommandResult done = shell(script);
    EXPECT_EQ(done.exit_code, code) << script << "\n" << done.out << done.err;
    return done.out + done.err;
  }

  std::vector<Result> results(const std::string& run = "run") const {
    return read_run(folder_ / run).results;
  }

  testing::TemporaryFolder folder_;
};

TEST_F(Script, AnEmptyCallIsNoEvidence) {
  EXPECT_THAT(expect_exit(3, "flawed only_empty_calls \"$small\" --tokens 0,9 --out run"),
              HasSubstr("Nothing was checked"));
  EXPECT_THAT(read_text_file(folder_ / "run/junit.xml"), HasSubstr("<error"));
  EXPECT_NE(shell("moecheck gate base run --accept").exit_code, 0);
  EXPECT_THAT(expect_exit(0, "moecheck report run"), HasSubstr("Nothing was checked"));
  expect_exit(0, "flawed none \"$small\" --tokens 0,9");
}

TEST_F(Script, WhatWasNamedMustBeChecked) {
  const std::vector<std::pair<std::string, std::string>> named{
      {"--backend example", "moecheck check --backend cpu --backend $plugins/example.so int8"},
      {"--scheme int8", "flawed none \"$small\" --scheme bf16,int8"},
      {"--tokens 4096", "flawed none --suite smoke --tokens 1,4096"},
      {"--model mixtral-8x7b",
       "moecheck check --backend cpu --no-properties --suite mine.json --model mixtral-8x7b,qwen3-30b-a3b"},
      {"--tactic only_empty_calls", "flawed none,only_empty_calls \"$small\""},
      {"int8", "flawed none \"$small\" int8"}};
  write_file_atomically(folder_ / "mine.json",
                        R"({"format": 1, "cases": ["qwen3-30b-a3b bf16 hidden=64 intermediate=32"]})");
  for (const auto& [name, command] : named)
    EXPECT_THAT(expect_exit(3, command), HasSubstr("NOT MET: " + name + " was asked for"));
  expect_exit(
      0, "for i in 0 1; do flawed none \"$small\" --scheme bf16,int8 --shard $i/2 --out s$i; done; true");
  EXPECT_THAT(expect_exit(3, "moecheck merge s0 s1"), HasSubstr("--scheme int8 was asked for"));
}

TEST_F(Script, ASchemeKeepsTheCasesThatServeEveryScheme) {
  write_file_atomically(
      folder_ / "mine.json",
      R"({"format": 1, "cases": ["int8", "fp16", "op=route routing=deepseek-v3 experts=64", "op=activation"]})");
  expect_exit(1,
              "moecheck check --backend faulty --tactic group-score-max --shrink 0 --suite mine.json "
              "--scheme int8 --out run");
  std::vector<std::string> ops;
  for (const Result& result : results()) ops.push_back(result.op);
  EXPECT_THAT(ops, ::testing::ElementsAre("moe_layer", "route", "activation"));
}

TEST_F(Script, ALibraryThatAPluginLinksIsPartOfItsBuild) {
  const std::string functions = R"sh(
    library() { echo "int version = $1;" | cc -shared -fPIC -xc - -o libhelper.so; }
    check() { moecheck check --backend ./mine.so "$small activation=relu2" --tokens 1,2 "$@"; }
  )sh";
  expect_exit(0, functions + R"sh(library 1 &&
    cc -shared -fPIC "$source/harness/tests/plugins/abi_1/plugin.c" -o mine.so -lm -L. -Wl,--no-as-needed,-rpath,"$PWD" -lhelper &&
    check --out run --resume && check --out run --resume && check --out s0 --shard 0/2 && library 2 &&
    check --out s1 --shard 1/2)sh");
  EXPECT_THAT(expect_exit(2, functions + "check --out run --resume"), HasSubstr("libhelper.so"));
  EXPECT_THAT(expect_exit(1, "moecheck merge s0 s1"), HasSubstr("libhelper.so"));
}

TEST_F(Script, PropertiesThatABackendRefusesAreShownAndMeetNoRequirement) {
  EXPECT_THAT(expect_exit(0, "flawed one_batch \"$small\" --out run"),
              AllOf(HasSubstr("property not tested"), HasSubstr("larger-batch")));
  EXPECT_THAT(results().at(0).missed_checks,
              ::testing::Contains(MissedCheck{"larger-batch", "9 tokens", true}));
  EXPECT_THAT(expect_exit(1, "flawed one_batch \"$small\" --require bf16"),
              HasSubstr("refused the calls of"));
  expect_exit(0, "flawed none \"$small\" --require bf16");
}

TEST_F(Script, ASuitesNewFeaturesFailNoRequirementOfAnOlderBackend) {
  expect_exit(0, R"sh(
    echo "{\"format\": 1, \"cases\": [\"$small\", \"$small routed_scale=2\"]}" >suite.json
    for i in 0 1; do flawed none --suite suite.json --require bf16 --shard $i/2 --out $i; done
    moecheck merge 0 1 --out run)sh");
  EXPECT_EQ(results().at(1).status(), Status::Unsupported);
}

TEST_F(Script, EveryRowOfASampledCaseIsLookedAt) {
  const std::string line = " 'bf16 hidden=128 intermediate=32 tokens=8193 sample=512' --no-properties";
  EXPECT_THAT(expect_exit(1, "flawed rare_rows" + line), HasSubstr("the wrong values are zero"));
  expect_exit(1, "flawed row_101" + line);
  expect_exit(0, "flawed none" + line);
}

TEST_F(Script, AFailureThatGrewIsANewOne) {
  expect_exit(0, R"sh(
    for gain in 1.1 1.11 10; do FLAWED_GAIN=$gain flawed none,gain "$small" --out $gain; done
    flawed none "$small" --out good
    entry=$(moecheck gate good 1.1 | sed -n 's/^ *as an entry *//p' | sed 's/"reason":""/"reason": "a scale"/')
    echo "{\"failures\": [$entry]}" >known.json)sh");
  expect_exit(0, "moecheck gate good 1.11 --known known.json && moecheck gate 1.1 1.11");
  expect_exit(1, "moecheck gate good 10 --known known.json");
  EXPECT_THAT(expect_exit(1, "moecheck gate 1.1 10"), HasSubstr("worse than in the baseline"));
}

TEST_F(Script, WordingNeverMattersToTheGate) {
  expect_exit(0, R"sh(flawed none,gain,unwritten_row,always_errs "$small" --out run
    sed -E 's/"(message|pattern|extent)":"[^ "]*/"\1":"other/g' run/results.json >reworded.json
    ! cmp -s run/results.json reworded.json && moecheck gate reworded.json run && moecheck gate run reworded.json)sh");
}

TEST_F(Script, ShrinkingKeepsTheSameError) {
  expect_exit(
      1, "moecheck check --backend $plugins/flawed.so --tactic two_errors \"$small\" --tokens 40 --out run");
  const std::string shrunk = results().at(0).failure()->shrunk_case;
  ASSERT_NE(shrunk, "");
  EXPECT_GE(parse_case_line(shrunk).tokens, 8) << shrunk;
}

TEST_F(Script, TimedCallsGetFreshInputs) {
  write_file_atomically(
      folder_ / "fast.json",
      R"({"devices": [{"name": "test device", "bandwidth_gbs": 900, "peak_tflops": {"bf16": 900}}]})");
  const std::string bench = "moecheck bench --backend $plugins/flawed.so --samples 5 --shrink 0 \"$small\" ";
  EXPECT_THAT(expect_exit(1, bench + "--hardware fast.json --tactic keeps_its_result"),
              HasSubstr("while it was timed"));
  expect_exit(0, bench + "--hardware fast.json --tactic none");
  expect_exit(0, "sed 's/\"bf16\": 900/\"bf16\": 0.000001/' fast.json >slow.json");
  EXPECT_THAT(expect_exit(1, bench + "--hardware slow.json --tactic none"),
              HasSubstr("the device needs at least"));
}

TEST_F(Script, AUsersDataIsCopiedOnlyOnRequest) {
  write_case_file(folder_ / "private.safetensors",
                  generate(parse_case_line("bf16 hidden=64 intermediate=32")), {});
  expect_exit(1, "flawed gain private.safetensors --out run");
  EXPECT_EQ(expect_exit(0, "ls run/failures"), "0001.txt\n");
  EXPECT_THAT(expect_exit(1, "sh run/failures/0001.txt"), HasSubstr("a uniform gain of 1.5"));
  expect_exit(1, "flawed gain private.safetensors --out run --keep-data");
  EXPECT_EQ(expect_exit(0, "ls run/failures"), "0001.safetensors\n");
}

TEST_F(Script, ACheckpointsWeightsStayOutOfTheRun) {
  SKIP_WITHOUT_VECTORS();
  const std::string checkpoint = testing::vectors_dir() / "checkpoints/mixtral";
  expect_exit(1, "moecheck check --backend faulty --tactic gate-up-swapped --out run '" + checkpoint + "'");
  EXPECT_THAT(expect_exit(0, "ls run/failures"), Not(HasSubstr(".safetensors")));
  EXPECT_THAT(read_text_file(folder_ / "run/failures/0001.txt"), HasSubstr(checkpoint));
}

TEST_F(Script, ARunGivesUpOnAKernelThatAlwaysHangs) {
  EXPECT_THAT(expect_exit(1, "flawed hangs \"$small\" --tokens 1,2,3,4,5,6,7,8 --timeout 0.05 --out run"),
              HasSubstr("hung 3 times in a row"));
  EXPECT_EQ(std::ranges::count(results(), Status::Timeout, &Result::status), 3);
  EXPECT_EQ(std::ranges::count(results(), Status::Skipped, &Result::status), 5);
}

#ifndef __SANITIZE_ADDRESS__  // a sanitizer reserves more address space than any such limit
TEST_F(Script, AnEmptyCallMeetsNoRequirement) {
  EXPECT_THAT(expect_exit(1,
                          "ulimit -d 4000000; flawed none --require bf16 'bf16 experts=2 hidden=8192 "
                          "intermediate=16' --tokens 0,400000"),
              HasSubstr("bf16 is required"));
}

TEST_F(Script, ACaseOverTheAddressSpaceLimitIsSkipped) {
  expect_exit(3,
              "ulimit -v 600000; flawed none 'bf16 hidden=4096 intermediate=2048 tokens=2' 'bf16 hidden=8192 "
              "intermediate=16 tokens=20000' \"$small\" --out run");
  std::vector<Status> statuses;
  for (const Result& result : results()) statuses.push_back(result.status());
  EXPECT_THAT(statuses, ::testing::ElementsAre(Status::Skipped, Status::Skipped, Status::Pass));
}
#endif

}  // namespace
}  // namespace moecheck
