// Shards, merging, and runs that are cut short, as a user meets them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>

#include "cases/files/atomic_file.h"
#include "cases/recorded_case.h"
#include "harness/runs/selection.h"
#include "harness/runs/shard.h"
#include "harness/store/journal.h"
#include "harness/store/run_file.h"
#include "harness/store/run_store.h"
#include "reference/core/error.h"
#include "reference/layer/profile.h"
#include "reports/results_json.h"
#include "reports/stored_outcome.h"
#include "reports/text.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using testing::CommandResult;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

std::string plugin(const std::string& name) {
  return testing::build_dir() / "tests" / "plugins" / (name + ".so");
}

constexpr const char* kSmall = "bf16 hidden=32 intermediate=16";

Words flawed(const std::string& command, const std::string& tactics) {
  return {command, "--backend", plugin("flawed"), "--tactic", tactics, "--shrink", "0", "--threads", "1"};
}

Words passing_run() { return flawed("check", "none") + Words{kSmall, "--tokens", "1,2,3,4"}; }

// Its first two results come at once, and the third never while the file `stall` exists.
Words stalling_run() {
  return {"check",    "--backend", plugin("flawed"), "--tactic", "none,gain,stalls",
          "--shrink", "0",         "--threads",      "1",        kSmall,
          "--tokens", "1,2"};
}

class Runs : public ::testing::Test {
 protected:
  fs::path path(const std::string& name) const { return folder_ / name; }

  CommandResult run(const Words& arguments) const {
    return testing::run_moecheck(arguments, {.directory = folder_.path()});
  }

  // With this build's moecheck in PATH, and `arguments` as "$@".
  CommandResult shell(const std::string& script, const Words& arguments = {}) const {
    return testing::run_command(
        Words{"bash", "-c", "PATH=$0:$PATH; " + script, testing::build_dir()} + arguments,
        {.directory = folder_.path()});
  }

  // Into the folders s0, s1 and so on, whose names it returns.
  Words run_shards(const Words& arguments, int count) {
    Words folders;
    shard_exits_.clear();
    for (int index = 0; index < count; ++index) {
      folders.push_back(fmt::format("s{}", index));
      shard_exits_.push_back(
          run(arguments + Words{"--shard", fmt::format("{}/{}", index, count), "--out", folders.back()})
              .exit_code);
    }
    return folders;
  }

  std::string without_times(const std::string& name) const {
    moecheck::StoredRun stored = read_run(path(name));
    stored.started.clear();
    for (Device& device : stored.devices) {
      device.bandwidth.reset();
      device.peaks.clear();
    }
    for (Result& result : stored.results) {
      if (result.measurement) result.measurement = {.flops = result.measurement->flops};
    }
    return results_json(stored);
  }

  // Leaves the merged run in `all`, and returns the exit code that it shares with the unsharded one.
  int expect_merged_equals_unsharded(const Words& arguments, int count) {
    const int exit_code = run(arguments + Words{"--out", "all"}).exit_code;
    const std::string unsharded = without_times("all");
    fs::remove_all(path("all"));
    Words shards = run_shards(arguments, count);
    std::ranges::reverse(shards);
    const CommandResult merged = run(Words{"merge", "--out", "all"} + shards);
    EXPECT_EQ(merged.exit_code, exit_code) << merged.err;
    EXPECT_EQ(without_times("all"), unsharded);
    return exit_code;
  }

  // Runs stalling_run() into `cut`, and `action` once it has stalled. $! is its process, and `wait` its end.
  CommandResult when_stalled(const std::string& action, const Words& more = {}) const {
    // Without job control, a shell has its background jobs ignore SIGINT.
    CommandResult result = shell(
        "set -m; touch stall; moecheck \"$@\" --out cut & "
        "until [[ -s stall ]]; do kill -0 $! || exit 99; sleep 0.02; done; " +
            action + "; wait $!",
        stalling_run() + more);
    fs::remove(path("stall"));
    return result;
  }

  std::vector<int> shard_exits_;

 private:
  testing::TemporaryFolder folder_;
};

// Passes and failures of every kind take turns, so that each failure finds later calls already made.
TEST_F(Runs, JobsGiveTheResultsOfASerialRun) {
  Words lines;
  for (int seed = 0; seed < 2; ++seed) {
    for (const char* keys : {"tokens=0", "tokens=5", "tokens=9 data=lattice", "tokens=3 experts=4",
                             "tokens=2 ep=2", "tokens=7 limit=1.5", "tokens=4 data=lattice"})
      lines.push_back(fmt::format("fp8_block hidden=128 {} seed={}", keys, seed));
  }
  for (const Words& backend :
       {Words{"--backend", "cpu"},
        Words{"--backend", "faulty", "--tactic", "none,clamp-dropped", "--no-identify"},
        Words{"--backend", "faulty", "--tactic", "clamp-dropped", "--no-identify", "-x"}}) {
    std::vector<std::string> results;
    for (const char* jobs : {"1", "4"}) {
      fs::remove_all(path("run"));
      const CommandResult result =
          run(Words{"check", "--shrink", "0", "--out", "run", "--jobs", jobs} + backend + lines);
      EXPECT_EQ(result.exit_code, backend[1] == "cpu" ? 0 : 1) << result.out << result.err;
      const std::string stored = without_times("run");
      results.push_back(stored.substr(stored.find("\"results\":[")));
    }
    EXPECT_EQ(results[0], results[1]) << backend.back();
  }
}

TEST(ParseShard, CountsFromZero) {
  EXPECT_EQ(parse_shard("3/4").index, 3);
  EXPECT_EQ(parse_shard("3/4").count, 4);
  for (const char* text : {"", "1", "4/4", "-1/4", "0/0", "1/2/3", "a/b", "1/", "0/99999999999999999999"})
    EXPECT_THROW(parse_shard(text), InputError) << text;
}

TEST(AssignShards, SplitsSharedWeightsOnlyWhereThatPays) {
  const auto shards_used = [](double setup) {
    const std::vector<int64_t> owners = assign_shards(std::vector<Workload>(8, {"w", setup, 1}), 4);
    return std::set(owners.begin(), owners.end()).size();
  };
  EXPECT_EQ(shards_used(100), 1);
  EXPECT_EQ(shards_used(0.1), 4);
  EXPECT_EQ(shards_used(0), 4);
  EXPECT_THAT(assign_shards({{"a", 0, 1}, {"b", 0, 1}, {"c", 0, 3}, {"d", 0, 1}}, 2),
              ElementsAre(1, 1, 0, 1));
}

TEST(AssignShards, BalancesTheNightlySuite) {
  std::vector<Workload> cases;
  for (const SelectedCase& selected : select_cases({.suite = "nightly"}, Purpose::Check).cases)
    cases.push_back(estimate_workload(selected));
  const auto longest = [&](int64_t shards) {
    const std::vector<int64_t> owners = assign_shards(cases, shards);
    std::vector<double> loads(shards);
    std::set<std::pair<int64_t, std::string>> made;
    for (size_t i = 0; i < cases.size(); ++i)
      loads[owners[i]] +=
          cases[i].work + (made.emplace(owners[i], cases[i].weights).second ? cases[i].setup : 0);
    return std::ranges::max(loads);
  };
  EXPECT_LT(longest(8), 1.1 * longest(1) / 8);
}

TEST(StoredCommand, GivesItsWordsBack) {
  const Words words{"plain", "two words", "it's", "", "back\\slash", "'", "new\nline"};
  EXPECT_EQ(parse_results(results_json({.command = shell_command(words)})).request, words);
}

TEST_F(Runs, AJournalThatIsCutAnywhereHoldsWholeJobs) {
  const std::vector<Result> job{{.case_line = "rank 0"}, {.case_line = "rank 1"}};
  Journal(path("journal"), job).append(job);
  std::set<size_t> counts;
  for (auto size = static_cast<int64_t>(fs::file_size(path("journal"))); size >= 0; --size) {
    fs::resize_file(path("journal"), size);
    counts.insert(read_journal(path("journal")).size());
  }
  EXPECT_THAT(counts, ElementsAre(0, 2, 4));
}

TEST_F(Runs, MergedFailuresReplayWithoutTheShards) {
  const Words arguments =
      flawed("check", "none,gain") + Words{kSmall, "int8", "--tokens", "1,2,3", "--label", "v1"};
  EXPECT_EQ(expect_merged_equals_unsharded(arguments, 3), 1);
  for (const char* shard : {"s0", "s1", "s2"}) EXPECT_FALSE(read_run(path(shard)).results.empty());

  ASSERT_EQ(
      shell("mv s0 moved; moecheck merge moved/results.json s1 s2 --out \"it's here\"; rm -r moved s? all")
          .exit_code,
      0);
  const moecheck::StoredRun merged = read_run(path("it's here"));
  EXPECT_EQ(merged.label, "v1");
  EXPECT_EQ(std::ranges::count(merged.results, Status::Fail, &Result::status), 3);
  for (const Result& result : merged.results) {
    if (result.status() != Status::Fail) continue;
    EXPECT_THAT(shell(to_stored(result.outcome).diagnosis.replay + " --shrink 0").out,
                HasSubstr(to_stored(result.outcome).diagnosis.extent));
  }
}

TEST_F(Runs, ShardsAgreeOnLinesThatRoundToOneAndOnTheLadder) {
  write_file_atomically(path("ladder.json"), R"({"format": 1, "ladder": true, "groups": [
    {"name": "low", "cases": ["bf16 hidden=25 intermediate=16 tokens=1", "bf16 hidden=26 intermediate=16 tokens=1"]},
    {"name": "high", "cases": ["bf16 hidden=27 intermediate=16 tokens=1", "bf16 hidden=64 intermediate=32"]}]})");
  expect_merged_equals_unsharded(flawed("check", "gain") + Words{"--suite", "ladder.json"}, 4);
  EXPECT_EQ(read_run(path("all")).results.size(), 2);
  EXPECT_THAT(run({"merge", "s0", "s1", "s2", "s3"}).out, HasSubstr("fails is 'low'"));
}

TEST_F(Runs, BenchAndFuzzMergeToo) {
  EXPECT_EQ(expect_merged_equals_unsharded(flawed("bench", "none") + Words{kSmall, "--tokens", "1,2,3"}, 2),
            0);
  EXPECT_TRUE(read_run(path("all")).results.at(2).measurement);

  const Words fuzz{"--cases", "11",    "--scheme",
                   "bf16",    "--set", "tokens=2 experts=2 top_k=1 hidden=32 intermediate=16"};
  expect_merged_equals_unsharded(flawed("fuzz", "none,gain") + fuzz + Words{"--require", "bf16"}, 3);
  EXPECT_EQ(read_run(path("all")).results.size(), 22);
  for (const char* shard : {"s0", "s1", "s2"}) EXPECT_FALSE(read_run(path(shard)).results.empty());
}

TEST_F(Runs, OnlyTheWholeRunSettlesRequirements) {
  const Words one_case = flawed("check", "none") + Words{kSmall};
  EXPECT_EQ(expect_merged_equals_unsharded(one_case + Words{"--require", "bf16"}, 2), 0);
  EXPECT_THAT(shard_exits_, ElementsAre(0, 0));
  EXPECT_TRUE(read_run(path("s1")).results.empty());

  EXPECT_EQ(expect_merged_equals_unsharded(one_case + Words{"--require", "fp16"}, 2), 1);
  EXPECT_THAT(shard_exits_, ElementsAre(0, 0));

  const Words refused = flawed("check", "none") + Words{"int8", "--tokens", "1,2"};
  EXPECT_EQ(expect_merged_equals_unsharded(refused + Words{"--require", "int8"}, 2), 1);
  EXPECT_THAT(read_run(path("all")).unmet,
              ::testing::Contains(Unmet{UnmetKind::RequiredRefused, "flawed", "int8", 2}));
  EXPECT_EQ(expect_merged_equals_unsharded(refused, 3), 3);
  EXPECT_EQ(expect_merged_equals_unsharded(one_case + Words{"--backend", plugin("no_device")}, 2), 3);
}

TEST_F(Runs, ALayoutThatABackendLacksIsNoGapInARequiredScheme) {
  write_file_atomically(
      path("suite.json"),
      fmt::format(R"({{"format": 1, "cases": ["{}", "op=layout bf16 layout=up_gate"]}})", kSmall));
  EXPECT_EQ(run(flawed("check", "none") + Words{"--suite", "suite.json", "--require", "bf16"}).exit_code, 0);
}

TEST_F(Runs, QuantizersThatConflictOnlyAcrossShardsFailTheMerge) {
  const Case test = generate(parse_case_line("op=quantize fp8_block data=normal"));
  Words arguments{"check", "--backend", "recorded"};
  for (const std::string variant : {"vllm_group", "vllm_group_ue8m0"}) {
    arguments.push_back(variant + ".safetensors");
    write_case_file(path(arguments.back()), test,
                    run_op(test.problem, profile_from_params({{"x_quant", variant}})));
  }
  EXPECT_EQ(expect_merged_equals_unsharded(arguments, 2), 1);
  EXPECT_THAT(shard_exits_, ElementsAre(0, 0));
  const Result blamed = read_run(path("all")).results.at(1);
  EXPECT_THAT(blamed.message(), HasSubstr("no one quantizer"));
  EXPECT_EQ(shell(to_stored(blamed.outcome).diagnosis.replay).exit_code, 1);
  EXPECT_EQ(expect_merged_equals_unsharded(arguments, 1), 1);
  EXPECT_THAT(shard_exits_, ElementsAre(1));

  // The same across a resumption.
  moecheck::StoredRun cut = read_run(path("s0"));
  cut.shards = 0;
  cut.complete = false;
  cut.results.pop_back();
  write_file_atomically(path("s0/results.json"), results_json(cut));
  EXPECT_EQ(run(arguments + Words{"--out", "s0", "--resume"}).exit_code, 1);
  EXPECT_EQ(read_run(path("s0")).results.at(1), blamed);
}

TEST_F(Runs, MergeNamesWhatIsMissingDoubledOrForeign) {
  run_shards(passing_run(), 4);
  const CommandResult partial = run({"merge", "s0", "s2", "--out", "all"});
  EXPECT_EQ(partial.exit_code, 1);
  EXPECT_THAT(partial.out, HasSubstr("shards 1/4, 3/4 are missing"));
  EXPECT_FALSE(read_run(path("all")).complete);
  EXPECT_EQ(run({"merge", "all"}).exit_code, 1);

  run(passing_run() + Words{"--shard", "1/4", "--seed", "1", "--out", "seeded"});
  run(passing_run() + Words{"--shard", "1/4", "--label", "old", "--out", "labelled"});
  run(passing_run() + Words{"--shard", "1/2", "--out", "half"});
  const CommandResult mixed =
      run({"merge", "seeded", "labelled", "half", "s0", "s2", "s3", "./s3", "--out", "none"});
  EXPECT_EQ(mixed.exit_code, 2);
  EXPECT_THAT(mixed.err, AllOf(HasSubstr("seeded is not of the same run as s0: it was asked for other"),
                               HasSubstr("its label is 'old'"), HasSubstr("half is not of the same run"),
                               HasSubstr("shard 3/4 is given twice: s3 and ./s3")));
  EXPECT_FALSE(fs::exists(path("none")));
  EXPECT_EQ(run({"merge", "s0", "s1", "s2", "s3", "--out", "s1/"}).exit_code, 2);

  moecheck::StoredRun other = read_run(path("s0"));
  other.backends.at(0).file_hash = "another";
  write_file_atomically(path("s0/results.json"), results_json(other));
  const CommandResult rebuilt = run({"merge", "s0", "s1", "s2", "s3"});
  EXPECT_EQ(rebuilt.exit_code, 1);
  EXPECT_THAT(rebuilt.out, AllOf(HasSubstr("shard 0/4 (s0"), HasSubstr("another build of flawed")));
}

TEST_F(Runs, MergeNamesAKilledShardAndKeepsWhatItFound) {
  when_stalled("kill -KILL $!", {"--shard", "0/1"});
  const CommandResult merged = run({"merge", "cut", "--out", "all"});
  EXPECT_THAT(merged.out, AllOf(HasSubstr("shard 0/1 (cut"), HasSubstr("is incomplete: it has 2 results")));
  EXPECT_FALSE(read_run(path("all")).complete);
  EXPECT_TRUE(fs::exists(path("all/failures/0002.safetensors")));
}

TEST_F(Runs, WhatFinishedOutlivesEverySignalAndIsNotRunAgain) {
  run(stalling_run() + Words{"--out", "cut"});
  const std::string uninterrupted = without_times("cut");
  for (const auto& [name, number] :
       {std::pair("INT", SIGINT), {"TERM", SIGTERM}, {"HUP", SIGHUP}, {"KILL", SIGKILL}}) {
    fs::remove_all(path("cut"));
    EXPECT_EQ(when_stalled(fmt::format("kill -{} $!", name)).exit_code, 128 + number);
    EXPECT_FALSE(read_run(path("cut")).complete);
    EXPECT_EQ(read_run(path("cut")).results.size(), 2) << name;
    EXPECT_THAT(run({"gate", "cut", "cut"}).out, HasSubstr("the run is incomplete"));
    if (number == SIGKILL) {
      std::ofstream(path("cut/results.journal"), std::ios::app) << R"({"case":"cut of)";
    } else {
      EXPECT_THAT(read_text_file(path("cut/junit.xml")), HasSubstr("cut short"));
    }
    const CommandResult resumed = run(stalling_run() + Words{"--out", "cut", "--resume"});
    EXPECT_EQ(resumed.exit_code, 1) << resumed.err;
    // Only the summary of groups shows the failure from before the signal.
    const std::string resumed_lines = resumed.out.substr(0, resumed.out.find("Group 1"));
    EXPECT_THAT(resumed_lines, ::testing::Not(::testing::ContainsRegex("FAIL[^\n]* tokens=1 ")));
    EXPECT_EQ(without_times("cut"), uninterrupted);
  }
}

TEST_F(Runs, AWorkerThatTheSchedulerSignalsFirstIsNoCrash) {
  when_stalled("kill -TERM $(<stall); sleep 0.05; kill -TERM $!");
  EXPECT_EQ(std::ranges::count(read_run(path("cut")).results, Status::Crash, &Result::status), 0);
}

TEST_F(Runs, ASupervisorThatTheSchedulerKillsFirstIsNoCrash) {
  when_stalled("read -r _ _ _ parent _ </proc/$(<stall)/stat; kill -KILL $parent; sleep 0.5; kill -TERM $!");
  EXPECT_EQ(std::ranges::count(read_run(path("cut")).results, Status::Crash, &Result::status), 0);
}

TEST_F(Runs, WhatFinishedOutlivesAFullDisk) {
  // A limit on the size of files would also stop a case's tensors, so the first nine are cases that it
  // refuses.
  const Words arguments =
      flawed("check", "none") + Words{"int8", kSmall, "--tokens", "1,2,3,4,5,6,7,8,9", "--out", "cut"};
  const CommandResult full = shell("trap '' XFSZ; ulimit -f 2; moecheck \"$@\" >/dev/null", arguments);
  EXPECT_EQ(full.exit_code, 2);
  EXPECT_THAT(full.err, HasSubstr("cannot write"));
  const moecheck::StoredRun cut = read_run(path("cut"));
  EXPECT_FALSE(cut.complete);
  EXPECT_GT(cut.results.size(), 1);
  EXPECT_EQ(run(arguments + Words{"--resume"}).exit_code, 3);
  EXPECT_EQ(read_run(path("cut")).results.size(), 18);
}

TEST_F(Runs, ReplacesEachFileWholeOrNotAtAll) {
  const Words arguments = flawed("check", "none") + Words{kSmall, "--out", "run", "--resume"};
  run(arguments);
  moecheck::StoredRun cut = read_run(path("run"));
  cut.complete = false;
  const std::string marked = results_json(cut) + "// the first file";
  write_file_atomically(path("run/results.json"), marked);
  // A file that is rewritten in place changes under its second name too.
  fs::create_hard_link(path("run/results.json"), path("cut.json"));
  EXPECT_EQ(run(arguments).exit_code, 0);
  EXPECT_EQ(read_text_file(path("cut.json")), marked);

  fs::copy(path("run"), path("before"), fs::copy_options::recursive | fs::copy_options::create_hard_links);
  EXPECT_EQ(run(arguments).exit_code, 0);
  for (const char* name : {"results.json", "junit.xml", "report.html"})
    EXPECT_FALSE(fs::equivalent(path("run") / name, path("before") / name)) << name;

  EXPECT_THAT(shell("trap '' XFSZ; ulimit -f 8; moecheck \"$@\"", arguments).err,
              HasSubstr("report.html: cannot write"));
  EXPECT_EQ(fs::file_size(path("run/report.html")), fs::file_size(path("before/report.html")));
}

TEST_F(Runs, AFailureReplaysUnderAwkwardNames) {
  const std::string library = "it's my $PLUGIN; é.so";
  const std::string out = "-it's my $RUN; é";
  fs::copy_file(plugin("flawed"), path(library));
  run({"check", "--backend", library, "--tactic", "gain", "--shrink", "0", kSmall, "--out=" + out});
  const Diagnosis stored = to_stored(read_run(path(out)).results.at(0).outcome).diagnosis;
  EXPECT_THAT(shell(stored.replay + " --shrink 0").out, HasSubstr(stored.extent));
}

TEST_F(Runs, FuzzResumesItsSequence) {
  const Words arguments = flawed("fuzz", "none") + Words{"--cases", "6", "--scheme", "bf16", "--out", "cut"};
  run(arguments);
  const std::string uninterrupted = without_times("cut");
  moecheck::StoredRun cut = read_run(path("cut"));
  cut.complete = false;
  cut.results.resize(3);
  write_file_atomically(path("cut/results.json"), results_json(cut));
  for (int again = 0; again < 2; ++again) {
    EXPECT_EQ(run(arguments + Words{"--resume"}).exit_code, 0);
    EXPECT_EQ(without_times("cut"), uninterrupted);
  }
}

TEST_F(Runs, ResumeRefusesAnotherRequestOrAChangedBackend) {
  fs::copy_file(plugin("flawed"), path("mine.so"));
  const Words arguments{"check", "--backend", "mine.so", "--tactic", "none",
                        kSmall,  "--out",     "cut",     "--resume"};
  EXPECT_EQ(run(arguments).exit_code, 0);
  const std::string stored = read_text_file(path("cut/results.json"));
  for (const Words& change : std::vector<Words>{{"--tokens", "3"},
                                                {"--seed", "1"},
                                                {"--label", "x"},
                                                {"--shard", "0/2"},
                                                {"--profile", "exact"}}) {
    EXPECT_THAT(run(arguments + change).err, HasSubstr("cannot resume")) << change[0];
  }
  const auto resume_edited = [&](void (*edit)(moecheck::StoredRun&)) {
    moecheck::StoredRun edited = parse_results(stored);
    edit(edited);
    write_file_atomically(path("cut/results.json"), results_json(edited));
    return run(arguments).err;
  };
  EXPECT_THAT(resume_edited([](moecheck::StoredRun& cut) { cut.version = "0"; }),
              HasSubstr("moecheck 0 made it"));
  EXPECT_THAT(resume_edited([](moecheck::StoredRun& cut) { cut.devices.at(0).driver = "0"; }),
              HasSubstr("with driver"));
  write_file_atomically(path("cut/results.json"), stored);
  std::ofstream(path("mine.so"), std::ios::app) << "rebuilt";
  EXPECT_THAT(run(arguments).err, HasSubstr("another build"));
  EXPECT_EQ(read_text_file(path("cut/results.json")), stored);
  EXPECT_EQ(run(passing_run() + Words{"--resume"}).exit_code, 2);
}

TEST_F(Runs, AnEarlierRunMovesAsideAndStillReplays) {
  when_stalled("kill -KILL $!");
  EXPECT_THAT(run(passing_run() + Words{"--out", "cut"}).out, HasSubstr("cut/earlier/1"));
  EXPECT_THAT(run({"merge", "cut/earlier/1", "--out", "cut"}).out, HasSubstr("cut/earlier/2"));
  EXPECT_EQ(read_run(path("cut/earlier/2")).results.size(), 4);
  fs::remove_all(path("cut/failures"));
  EXPECT_EQ(
      shell(to_stored(read_run(path("cut/earlier/1")).results.at(1).outcome).diagnosis.replay).exit_code, 1);
}

TEST_F(Runs, ARunThatOutgrowsItsFileStopsAndStaysReadable) {
  ASSERT_EQ(run(passing_run() + Words{"--out", "small"}).exit_code, 0);
  moecheck::StoredRun stored = read_run(path("small"));
  stored.complete = false;
  RunStore store(path("large"), stored, /*resume=*/false);
  store.begin(stored);
  for (int half = 0; half < 2; ++half) {
    Result large = stored.results.back();
    ++large.order;
    large.outcome = Skipped{std::string(kMostResultValues / 2, ',')};  // the limit counts marks, also in text
    stored.results.push_back(large);
  }
  EXPECT_REFUSED(store.save_newest(stored, 2), "6 results are more than a results file can hold");
  EXPECT_TRUE(read_run(path("large")).results == stored.results);
}

TEST_F(Runs, AFolderTakesOneRunAtATime) {
  const CommandResult both =
      when_stalled("moecheck check --backend cpu bf16 --out cut; echo exit $?; kill -KILL $!");
  EXPECT_THAT(both.out, HasSubstr("exit 2"));
  EXPECT_THAT(both.err, HasSubstr("another run is writing to cut"));
  EXPECT_FALSE(fs::exists(path("cut/earlier")));
}

}  // namespace
}  // namespace moecheck
