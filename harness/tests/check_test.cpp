// `check` and `fuzz` as a user runs them, on plug-ins that are wrong on purpose.
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "cases/files/atomic_file.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "harness/diagnose/shrink.h"
#include "harness/fuzz/random_line.h"
#include "reports/results_json.h"
#include "reports/stored_outcome.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr const char* kSmall = "bf16 hidden=64 intermediate=32 tokens=9";

std::string plugin(const std::string& name) {
  return testing::build_dir() / "tests" / "plugins" / (name + ".so");
}

::testing::AssertionResult holds(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "no '" << part << "' in: " << text;
}

bool ran(const Result& result, const std::string& check) {
  return std::ranges::count(result.checks, check) == 1;
}

struct Finished : testing::CommandResult {
  std::vector<Result> results;
};

class Command : public ::testing::Test {
 protected:
  Finished run(Words arguments, Words environment = {}) {
    const fs::path out = folder_ / std::to_string(++runs_);
    arguments.insert(arguments.end(), {"--out", out, "--threads", "1"});
    Finished outcome{testing::run_moecheck(arguments, {.environment = std::move(environment)})};
    if (fs::exists(out / "results.json"))
      outcome.results = parse_results(read_text_file(out / "results.json")).results;
    return outcome;
  }

  Result check_flaw(const std::string& flaw, const std::string& line, Words environment = {},
                    const char* shrink = "0") {
    const Finished outcome =
        run({"check", "--backend", plugin("flawed"), "--tactic", flaw, "--shrink", shrink, line},
            std::move(environment));
    EXPECT_EQ(outcome.results.size(), 1) << outcome.err;
    return outcome.results.empty() ? Result() : outcome.results.front();
  }

  // Through a shell, as it would be pasted.
  Finished replay(const Result& failure) {
    const fs::path out = folder_ / std::to_string(++runs_);
    const std::string command = to_stored(failure.outcome).diagnosis.replay + " --out \"$1\"";
    Finished outcome{
        testing::run_command({"sh", "-c", "PATH=\"$0:$PATH\"; " + command, testing::build_dir(), out})};
    outcome.results = parse_results(read_text_file(out / "results.json")).results;
    return outcome;
  }

  fs::path last_out() const { return folder_ / std::to_string(runs_); }

 private:
  testing::TemporaryFolder folder_;
  int runs_ = 0;
};

TEST_F(Command, ACorrectKernelPassesEveryProperty) {
  const Result result = check_flaw("none", "bf16 hidden=32 intermediate=256 tokens=9", {"FLAWED_DEVICE=1"});
  EXPECT_EQ(result.status(), Status::Pass) << result.message();
  for (const char* check :
       {"deterministic", "batch-invariant", "token-order", "larger-batch", "small-after-large",
        "expert-order", "two-weight-sets", "nan-rows", "nan-experts", "tp-sum", "graph-replay",
        "graph-new-inputs", "graph-after-larger", "graph-reload", "graph-canaries"}) {
    EXPECT_TRUE(ran(result, check)) << check;
  }
  EXPECT_TRUE(ran(check_flaw("none", std::string(kSmall) + " ep=3 ep_rank=1 data=lattice"), "ep-sum"));
}

TEST_F(Command, EachPropertyCatchesAFlawThatTheFirstCallHides) {
  struct Example {
    std::string flaw;
    std::string property;
    std::string line = kSmall;
  };
  for (const Example& example :
       std::vector<Example>{{"hides_poison", "rerun"},
                            {"drifts", "deterministic"},
                            {"batch_bits", "batch-invariant"},
                            {"few_rows", "larger-batch"},
                            {"keeps_largest_batch", "small-after-large"},
                            {"caches_weights", "expert-order"},
                            {"follows_last_weights", "two-weight-sets"},
                            {"touches_next_row", "nan-rows"},
                            {"touches_every_expert", "nan-experts"},
                            {"second_tp_rank", "tp-sum", "bf16 hidden=32 intermediate=256 tokens=9"},
                            {"first_ep_rank", "ep-sum", std::string(kSmall) + " ep=2 ep_rank=1"},
                            {"keeps_its_result", "token-order"},
                            {"graph_keeps_ids", "graph-new-inputs"},
                            {"graph_keeps_weights", "graph-reload"}}) {
    const Words environment = example.flaw.starts_with("graph") ? Words{"FLAWED_DEVICE=1"} : Words();
    const Result result = check_flaw(example.flaw, example.line, environment);
    EXPECT_EQ(result.status(), Status::Fail) << example.flaw;
    EXPECT_EQ(result.outcome.verdict(), Verdict::Property) << example.flaw;
    EXPECT_TRUE(result.message().starts_with(example.property + ": "))
        << example.flaw << ": " << result.message();
    EXPECT_TRUE(ran(result, example.property)) << example.flaw;
  }
}

TEST_F(Command, ACrashWhileAGraphIsDestroyedIsReported) {
  const Result result = check_flaw("graph_teardown", kSmall, {"FLAWED_DEVICE=1"});
  EXPECT_EQ(result.status(), Status::Crash);
  EXPECT_TRUE(holds(result.message(), "while the graph was destroyed"));
}

TEST_F(Command, WhatIsNamedTwiceRunsOnce) {
  const Result failure = check_flaw("gain,gain", kSmall);
  EXPECT_EQ(failure.status(), Status::Fail);
  const fs::path file = last_out() / "failures" / "0001.safetensors";
  EXPECT_EQ(run({"check", "--backend", "recorded", file, file}).results.size(), 1);
}

TEST_F(Command, ARecordingNamesWhatItsProfileDeclares) {
  check_flaw("gain", kSmall);
  const fs::path kept = last_out();
  write_file_atomically(kept / "profile.json", R"({"route_quant": "mxfp8"})");
  const Finished outcome =
      run({"check", "--backend", "recorded", kept / "failures", "--profile", kept / "profile.json"});
  EXPECT_EQ(outcome.results.at(0).declared, Words{"each route's output quantized as mxfp8"});
}

TEST_F(Command, WithoutPropertiesOnlyTheFirstCallIsJudged) {
  const Finished outcome = run({"check", "--backend", plugin("flawed"), "--tactic", "few_rows,gain",
                                "--shrink", "0", "--no-properties", kSmall});
  ASSERT_EQ(outcome.results.size(), 2);
  EXPECT_EQ(outcome.results[0].status(), Status::Pass);
  EXPECT_FALSE(ran(outcome.results[0], "larger-batch"));
  EXPECT_EQ(outcome.results[1].status(), Status::Fail);
  EXPECT_TRUE(holds(outcome.out, "Properties are not checked."));
}

TEST_F(Command, AFailureUnderTimingGetsNoTimeAndReplaysUnderTiming) {
  const Finished outcome =
      run({"bench", "--backend", plugin("flawed"), "--tactic", "tires", "--shrink", "0", kSmall},
          {"FLAWED_DEVICE=1"});
  const Result& failure = outcome.results.at(0);
  EXPECT_EQ(failure.status(), Status::Fail);
  EXPECT_TRUE(failure.message().starts_with("while it was timed")) << failure.message();
  EXPECT_FALSE(failure.measurement);
  EXPECT_TRUE(to_stored(failure.outcome).diagnosis.replay.starts_with("moecheck bench "));
}

TEST_F(Command, CatchesAGraphThatWritesToMemoryOfOthers) {
  const Result result = check_flaw("graph_keeps_freed_memory", kSmall, {"FLAWED_DEVICE=1"});
  EXPECT_EQ(result.status(), Status::Fail);
  EXPECT_TRUE(holds(result.message(), "freed after its capture and allocated again"));
}

TEST_F(Command, ACallPastCapacityMustBeRefusedOrRight) {
  const std::string line = std::string(kSmall) + " capacity=8";
  const Result refused = check_flaw("none", line);
  EXPECT_EQ(refused.status(), Status::Pass);
  EXPECT_TRUE(ran(refused, "capacity"));
  EXPECT_EQ(check_flaw("truncates_at_capacity", line).status(), Status::Fail);
  EXPECT_EQ(check_flaw("always_errs", line).status(), Status::Crash);
  EXPECT_EQ(check_flaw("none", line + " activation=gelu").status(), Status::Unsupported);
}

TEST_F(Command, NamesThePattern) {
  for (const auto& [flaw, pattern] : std::vector<std::pair<std::string, std::string>>{
           {"gain", "a uniform gain of 1.5"},
           {"one_expert", "expert 3 alone"},
           {"every_fourth_column", "the wrong values are zero; periodic: column 3 of every 4"},
           {"unwritten_row", "never written; the last token"},
           {"few_rows", "the last tokens, from 20 on"}}) {
    const Result result = check_flaw(flaw, "bf16 hidden=64 intermediate=32 tokens=40");
    EXPECT_TRUE(holds(to_stored(result.outcome).diagnosis.pattern, pattern));
  }
}

TEST_F(Command, PlacesAWrongTileAndSaysItOnce) {
  const Result result =
      check_flaw("tile", "bf16 experts=1 top_k=1 hidden=64 intermediate=32 tokens=17 data=lattice");
  const Diagnosis diagnosis = to_stored(result.outcome).diagnosis;
  EXPECT_EQ(diagnosis.stage, "out");
  EXPECT_TRUE(holds(diagnosis.extent, "of 1,088 outputs, in token 16, expert 0, "));
  EXPECT_TRUE(holds(diagnosis.example, "got 0x0000 (0)"));
  EXPECT_TRUE(holds(diagnosis.pattern, "alone in a tile after its first 16; the last tile of 16 columns"));
  EXPECT_FALSE(holds(result.message(), "0x"));
  const std::vector<std::string> cells = diagnosis.error_map.value().cells;
  EXPECT_EQ(std::ranges::count(cells, std::string(64, '0')), 16);
  EXPECT_GE(cells.back().find_first_not_of('0'), 48);
}

TEST_F(Command, TellsAWrongProfileFromAWrongKernel) {
  EXPECT_TRUE(holds(check_flaw("wrong_profile", kSmall).message(), "within the bound"));
  const Finished wrong =
      run({"check", "--backend", plugin("flawed"), "--tactic", "gain", "--profile", "exact", kSmall});
  EXPECT_TRUE(holds(wrong.results.at(0).message(), "no other legal arithmetic"));
}

TEST_F(Command, ShrinksAFaultInOneTile) {
  const Result result =
      check_flaw("tile", "qwen3-30b-a3b bf16 hidden=128 intermediate=48 tokens=129", {}, "300");
  EXPECT_EQ(to_stored(result.outcome).diagnosis.shrunk_case,
            "bf16 experts=1 top_k=1 hidden=16 intermediate=16 tokens=9 data=dense seed=0 v=1");
}

TEST_F(Command, AFailureReplaysFromItsFile) {
  for (const auto& [flaw, keys] : std::vector<std::pair<std::string, std::string>>{
           {"gain", " data=lattice"}, {"one_expert", ""}, {"first_ep_rank", " ep=2 ep_rank=1"}}) {
    const Result failure = check_flaw(flaw, kSmall + keys);
    for (const char* name : {"junit.xml", "report.html", "failures/0001.safetensors"})
      EXPECT_TRUE(fs::exists(last_out() / name)) << name;
    EXPECT_TRUE(to_stored(failure.outcome).diagnosis.replay.ends_with("0001.safetensors"));
    const Finished again = replay(failure);
    EXPECT_EQ(again.exit_code, 1);
    EXPECT_EQ(again.results.at(0).failure()->place.value().rows, failure.failure()->place.value().rows);
    // A broken property's file holds the wrong call, which the replay then makes first.
    if (!failure.failure()->property.empty()) continue;
    EXPECT_EQ(again.results.at(0).outcome.verdict(), failure.outcome.verdict());
    EXPECT_EQ(again.results.at(0).message(), failure.message());
    EXPECT_EQ(to_stored(again.results.at(0).outcome).diagnosis.extent,
              to_stored(failure.outcome).diagnosis.extent);
  }
}

TEST_F(Command, KeepsTheShrunkCaseWhenTheOriginalIsTooLarge) {
  const Result failure =
      check_flaw("gain", "bf16 experts=44 hidden=1024 intermediate=256 tokens=1", {}, "300");
  EXPECT_LT(fs::file_size(last_out() / "failures" / "0001.safetensors"), 10'000);
  EXPECT_EQ(replay(failure).exit_code, 1);
}

TEST_F(Command, ReportsABrokenBackendAndGoesOn) {
  for (const auto& [behaviour, status] :
       std::vector<std::pair<std::string, Status>>{{"crash", Status::Crash},
                                                   {"exit", Status::Crash},
                                                   {"hang", Status::Timeout},
                                                   {"zeros", Status::Fail}}) {
    const Finished outcome =
        run({"check", "--backend", plugin("host"), "--timeout", status == Status::Timeout ? "0.1" : "60",
             "--shrink", "0", kSmall, "--tokens", "1,2"},
            {"MISBEHAVE=" + behaviour});
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_EQ(std::ranges::count(outcome.results, status, &Result::status), 2) << outcome.out;
    if (status == Status::Fail) {
      EXPECT_TRUE(holds(to_stored(outcome.results.at(0).outcome).diagnosis.pattern, "out is all zeros"));
    }
  }
}

TEST_F(Command, ExitCodes) {
  const auto check = [&](Words arguments) {
    arguments.insert(arguments.begin(), {"check", "--backend", plugin("flawed"), "--tactic", "none"});
    return run(arguments).exit_code;
  };
  EXPECT_EQ(check({kSmall, "int8", "--require", "bf16"}), 3);
  EXPECT_EQ(check({kSmall, "int8", "--require", "int8"}), 1);
  EXPECT_EQ(check({kSmall, "--require", "fp16"}), 1);
  EXPECT_EQ(check({"bf16 tokns=3"}), 2);
  EXPECT_EQ(check({"int8"}), 3);
  EXPECT_EQ(run({"check", "--backend", plugin("no_device"), kSmall}).exit_code, 3);
  EXPECT_NE(run({"check", "--backend", "hip", kSmall}).exit_code, 2);
}

TEST_F(Command, JudgesRecordedStagesOfAnyWidth) {
  SKIP_WITHOUT_VECTORS();
  const testing::TemporaryFolder folder;
  write_file_atomically(folder / "profile.json", R"({
    "round": "gemm1,act_fn,act,weighted,out", "combine": "f32", "epilogue": "w", "act_math": "correct",
    "unit": "sm90_wgmma_fp8", "interval": 128, "scaling": "block",
    "x_quant": "vllm_group", "act_quant": "vllm_group"})");
  const Finished outcome =
      run({"check", "--backend", "recorded",
           testing::vectors_dir() / "kernels" / "vllm_triton_fp8_block_tile64.safetensors", "--profile",
           folder / "profile.json"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
  EXPECT_EQ(outcome.results.at(0).outcome.verdict(), Verdict::BitExact);
}

TEST_F(Command, FuzzRepeatsFromItsSeed) {
  const auto fuzz = [&](const char* seed) {
    return run({"fuzz", "--backend", "cpu", "--cases", "15", "--seed", seed});
  };
  const Finished first = fuzz("1");
  EXPECT_EQ(first.exit_code, 0) << first.out;
  EXPECT_EQ(std::ranges::count(first.results, "fuzz", &Result::group), 15);
  EXPECT_EQ(fuzz("1").results, first.results);
  EXPECT_NE(fuzz("2").results.at(0).case_line, first.results.at(0).case_line);
}

TEST_F(Command, FuzzStaysWithinANarrowBackendAndShrinks) {
  const Words flawed{"fuzz",    "--backend", plugin("flawed"), "--tactic",  "every_fourth_column",
                     "--cases", "3",         "--set",          "data=dense"};
  const Finished outcome = run(flawed);
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.results.size(), 3);
  EXPECT_TRUE(std::ranges::any_of(outcome.results, [](const Result& result) {
    return result.failed() && holds(result.failure()->shrunk_case, "hidden=16 intermediate=16 tokens=1 ");
  })) << outcome.out;
  EXPECT_EQ(run({"fuzz", "--backend", "cpu", "--set", "tokns=3"}).exit_code, 2);
  EXPECT_EQ(run({"fuzz", "--backend", "cpu", "--cases", "1", "--require", "nvfp4"}).exit_code, 0);
}

TEST(RandomLine, ReachesEveryOpSchemeAndKindOfDataWithinTheMultiples) {
  std::set<std::string> seen;
  for (int64_t index = 0; index < 1500; ++index) {
    const std::optional<CaseLine> line = random_line({.multiples = {.hidden = 48}}, 0, index);
    if (!line) continue;
    seen.insert({kOpNames.name(line->op), std::string(line->scheme.name), kDataNames.name(line->data)});
    EXPECT_TRUE(line->op != Op::MoeLayer || line->hidden % 48 == 0);
  }
  for (const std::string& scheme : scheme_names()) EXPECT_TRUE(seen.contains(scheme)) << scheme;
  for (const std::string_view op : kOpNames.names) EXPECT_TRUE(seen.contains(std::string(op))) << op;
  for (const std::string_view data : kDataNames.names) EXPECT_TRUE(seen.contains(std::string(data))) << data;
}

TEST(ShrinkLine, KeepsWhatTheFailureNeedsAndNothingElse) {
  const CaseLine failing =
      parse_case_line("deepseek-v3 fp8_block route=logits tp=2 ep=2 ep_rank=1 expert_bias=true tokens=300");
  const CaseLine shrunk = shrink_line(failing, {.hidden = 256}, [](const CaseLine& line) {
    const bool fails = line.expert_bias && line.tokens >= 77 && line.experts >= 3 && line.hidden > 600;
    return fails ? Attempt::Fails : Attempt::DoesNotFail;
  });
  EXPECT_EQ(shrunk, parse_case_line(
                        "fp8_block experts=3 top_k=1 hidden=768 intermediate=128 expert_bias=true tokens=77"))
      << to_string(shrunk);
  EXPECT_EQ(shrink_line(failing, {}, [](const CaseLine&) { return Attempt::GiveUp; }), failing);
}

TEST_F(Command, BenchTakesRecordedRoutingAndCountsTheExpertsThatItUses) {
  const testing::TemporaryFolder folder;
  const auto bench = [&](const std::vector<int64_t>& ids) {
    const fs::path file = folder / "live routing.safetensors";
    write_safetensors(file, {{"topk_ids", Tensor::from_values(DType::I64, {2, 2}, ids)}}, {});
    return run({"bench", "--backend", plugin("flawed"), "--routing", file, "--samples", "7",
                "bf16 hidden=64 intermediate=32 tokens=2"});
  };
  const Finished two = bench({5, 1, 1, 5});
  const Finished four = bench({0, 1, 2, 7});
  ASSERT_EQ(two.results.size(), 1) << two.err;
  const Measurement& timed = two.results[0].measurement.value();
  EXPECT_EQ(timed.samples_us.size(), 7);
  EXPECT_EQ(four.results.at(0).measurement.value().bytes - timed.bytes, 2 * 3 * 64 * 32 * 2);
  EXPECT_TRUE(holds(bench({0, 1, 2, 8}).err, "names expert 8"));
}

}  // namespace
}  // namespace moecheck
