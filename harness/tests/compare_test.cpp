// `moecheck compare`: its statistics, which results it pairs, and what it prints.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "cases/files/atomic_file.h"
#include "harness/cli/side_names.h"
#include "reports/compare/comparison_text.h"
#include "reports/results_json.h"
#include "reports/text.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Runs = std::vector<StoredRun>;

constexpr double kNoise = SlowdownRule{}.process_noise;

Result timed(const std::string& backend, const std::string& line, double us,
             const std::string& device = "GPU") {
  return {.case_line = line,
          .backend = backend,
          .tactic = "default",
          .device = device,
          .scheme = "bf16",
          .outcome = Passed(Verdict::BitExact, {1}),
          .measurement = Measurement{.median_us = us, .floor_us = 10, .samples_us = std::vector(20, us)}};
}

Result with_tactic(Result result, const std::string& tactic) {
  result.tactic = tactic;
  return result;
}

// It keeps its time, as a damaged file might.
Result failing(Result result) {
  result.outcome = Failure{FailureKind::WrongValues};
  return result;
}

StoredRun run_of(std::vector<Result> results, const std::string& label = "",
                 const std::string& kind = "bench") {
  return {.kind = kind, .label = label, .complete = true, .results = std::move(results)};
}

TwoWayComparison compared(const std::string& a, const std::string& b, const Runs& runs) {
  const auto [left, right] = sides_named(a, b, runs);
  return compare_sides(runs, side_of(a, left.choice, standing_of(runs, left.runs).current),
                       side_of(b, right.choice, standing_of(runs, right.runs).current), kNoise);
}

TEST(TimeRatio, WithSteadySamplesRestsOnTheNoiseBetweenProcesses) {
  const Measurement a = *timed("a", "", 100).measurement;
  const Measurement b = *timed("b", "", 102.5).measurement;
  const std::vector pairs(30, TimePair{&a, &b});
  // Student's 97.5% quantile at 400 degrees of freedom is 1.966. More points of one process do not narrow it.
  for (const size_t count : {1, 30}) {
    const TimeRatio ratio = time_ratio(std::span(pairs).first(count), 1, kNoise);
    EXPECT_NEAR(ratio.value, 1.025, 1e-12);
    EXPECT_NEAR(std::log(ratio.high / ratio.value), 1.966 * std::sqrt(2) * kNoise, 1e-4);
    EXPECT_FALSE(ratio.is_within_noise());
  }
  EXPECT_TRUE(time_ratio(std::span(pairs).first(1), 30, kNoise).is_within_noise());
}

TEST(TimeRatio, HoldsTheTrueRatioNineteenTimesInTwenty) {
  std::mt19937_64 bits(1);
  const auto normal = [&] {
    double sum = -6;
    for (int i = 0; i < 12; ++i) sum += static_cast<double>(bits() >> 11) * 0x1p-53;
    return sum;
  };
  const auto measure = [&](double us) {
    Measurement time;
    const double process = kNoise * normal();
    for (int i = 0; i < 30; ++i) time.samples_us.push_back(us * std::exp(process + 0.05 * normal()));
    return time;
  };
  int held = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Measurement a = measure(100);
    const Measurement b = measure(130);
    const TimePair pair{&a, &b};
    const TimeRatio ratio = time_ratio({&pair, 1}, 1, kNoise);
    held += ratio.low <= 1.3 && 1.3 <= ratio.high ? 1 : 0;
  }
  EXPECT_NEAR(held, 1900, 40);
}

TEST(Compare, BestIsTheFastestOtherBackendThatPassed) {
  const Runs runs{run_of({timed("ours", "x", 20), with_tactic(timed("ours", "x", 11), "other"),
                          timed("p", "x", 40), timed("q", "x", 50), timed("ours", "y", 20),
                          failing(timed("p", "y", 12)), timed("q", "y", 160)})};
  const TwoWayComparison comparison = compared("ours/default", "best", runs);
  const DeviceComparison& device = comparison.devices.at(0);
  EXPECT_EQ(device.timed.at(0).b->subject + device.timed.at(1).b->subject, "pq");
  const MeanRatio& mean = device.means.at(0);
  EXPECT_NEAR(mean.ratio.value, 4, 1e-9);
  EXPECT_NEAR(mean.a_share.value(), 0.5, 1e-9);
  EXPECT_NEAR(mean.b_share.value(), 0.125, 1e-9);
  EXPECT_THAT(comparison_text(comparison, false),
              AllOf(HasSubstr("p on GPU: in B it fails 1 case."), HasSubstr("A is 4.00 times as fast as B")));
  EXPECT_EQ(compared("ours", "p,q", runs).devices.at(0).timed.at(0).a->subject, "ours/other");
  EXPECT_EQ(compared("ours/default", "ours/other", runs).devices.at(0).means.at(0).b_faster, 1);
}

TEST(Compare, AFailureUnderCheckVoidsTheTimeUnderBench) {
  const StoredRun bench = run_of({timed("a", "x", 20), timed("b", "x", 15)});
  const StoredRun check = run_of({failing(timed("b", "x", 15))}, "", "check");
  for (const Runs& runs : {Runs{bench, check}, Runs{check, bench}}) {
    const DeviceComparison device = compared("a", "b", runs).devices.at(0);
    EXPECT_TRUE(device.timed.empty() && device.means.empty());
    EXPECT_FALSE(device.other_status.at(0).b->us);
    EXPECT_THAT(conclusion_of(device), HasSubstr("B fails and A does not: 1."));
  }
}

TEST(Compare, KeepsDevicesApart) {
  const Runs runs{run_of({timed("a", "x", 20), timed("b", "x", 40), timed("a", "x", 80, "NPU"),
                          timed("b", "x", 40, "NPU"), timed("c", "x", 11, "TPU")})};
  const std::vector<DeviceComparison> devices = compared("a", "best", runs).devices;
  EXPECT_NEAR(devices.at(0).means.at(0).ratio.value, 2, 1e-9);
  EXPECT_NEAR(devices.at(1).means.at(0).ratio.value, 0.5, 1e-9);
  EXPECT_EQ(devices.at(2).only_b.size(), 1U);
  EXPECT_FALSE(compared("a", "c", runs).has_common_point());
}

TEST(Compare, HoldsBothSidesToOneRoofline) {
  Runs runs{run_of({timed("a", "x", 25), timed("b", "x", 20)})};
  runs[0].results[0].measurement->floor_us = 15;
  const TwoWayComparison comparison = compared("a", "b", runs);
  EXPECT_NEAR(comparison.devices.at(0).means.at(0).a_share.value(), 0.4, 1e-9);
  EXPECT_THAT(comparison.notes.at(0).what, HasSubstr("different rooflines"));
}

TEST(Compare, GivesNoRatioToTimesThatWereTakenDifferently) {
  Runs runs{run_of({timed("a", "x", 20), timed("b", "x", 40)})};
  Measurement& time = *runs[0].results[1].measurement;
  const auto refusal = [&] { return compared("a", "b", runs).devices.at(0).refused.at(0).refusal; };
  time.graph = true;
  EXPECT_EQ(refusal(), "only B was timed as a graph");
  time.throttled = true;
  EXPECT_EQ(refusal(), "B was throttled");
  runs[0].results[0].measurement.reset();
  EXPECT_EQ(refusal(), "A has no time");
}

TEST(Compare, HoldsEachKernelOfACommitToItself) {
  const Runs runs{
      run_of({timed("a", "x", 20), timed("b", "x", 40), timed("a", "gone", 20), timed("a", "y", 20)},
             "v1.0-3-g1a2b3c4"),
      run_of({with_tactic(timed("a", "x", 20), "new"), timed("b", "x", 60), timed("a", "new", 20),
              failing(timed("a", "y", 20))},
             "5d6e7f8aa9")};
  const DeviceComparison device = compared("1a2b3c4d5", "@5D6E7F8", runs).devices.at(0);
  EXPECT_TRUE(device.timed.at(0).ratio.is_within_noise());
  EXPECT_NEAR(device.timed.at(1).ratio.value, 1.5, 1e-9);
  EXPECT_EQ(
      device.only_a.at(0).case_line + device.only_b.at(0).case_line + device.other_status.at(0).case_line,
      "gonenewy");
  EXPECT_NEAR(device.means.at(0).ratio.value, std::sqrt(1.5), 1e-9);
  EXPECT_EQ(compared("b@1a2b3c4", "5d6e7f8", runs).devices.at(0).points_on_both_sides(), 1);
  EXPECT_REFUSED(compared("a@5d6", "b", runs), "unknown label");
  EXPECT_REFUSED(compared("5d6e7f8", "best", runs), "must name a backend");
  EXPECT_REFUSED(compared("a/nwe", "b", runs), "a/new");
}

TEST(Compare, MarkdownKeepsNamesAsTextAndFitsAComment) {
  const std::string name = "@team [x](http://y) | `z`\n# w";
  StoredRun run = run_of({}, name);
  for (int i = 0; i < 500; ++i) {
    for (const std::string& backend : {name, std::string("b")})
      run.results.push_back(timed(backend, std::to_string(i) + std::string(400, 'c'), 20, name));
  }
  const std::string markdown = comparison_markdown(compared("b", "best", {run}));
  EXPECT_LE(markdown.size(), kLongestMarkdown);
  EXPECT_THAT(markdown, AllOf(HasSubstr("| `` @team [x](http://y) ¦ `z` # w `` |"), Not(HasSubstr("\n# w")),
                              HasSubstr("more, which"), HasSubstr("Geometric means")));
  EXPECT_THAT(comparison_text(compared(name, "b", {run}), false), Not(HasSubstr("\n# w")));
}

TEST(CompareCommand, ReadsRecordedRunsOfAnH200) {
  const std::filesystem::path recorded = testing::source_dir() / "reports/dashboard/tests/h200";
  const testing::TemporaryFolder folder;
  const auto peers = testing::run_moecheck({"compare", "--in", recorded, "CUDA/auto", "best", "--case",
                                            "bf16 top-k=1", "--markdown", folder / "new/peers.md"});
  EXPECT_EQ(peers.exit_code, 0) << peers.err;
  // The stored medians are 148.4 against 87.7 µs, and 434.5 against 247.2.
  EXPECT_THAT(peers.out, HasSubstr("A is 1.725 times as fast as B, in the geometric mean of 2 points"));
  EXPECT_THAT(read_text_file(folder / "new/peers.md"), HasSubstr("| 247.2 | 434.5 | 1.758 |"));

  const auto builds =
      testing::run_moecheck({"compare", recorded / "cuda-first.json", recorded / "cuda-second.json"});
  EXPECT_THAT(
      builds.out,
      HasSubstr("within noise of each other, in the geometric mean of 12 points. A is faster at 0, B at 2"));
  EXPECT_EQ(testing::run_moecheck({"compare", recorded / "cuda-first.json",
                                   testing::source_dir() / "reports/tests/h100-grid.json"})
                .exit_code,
            3);

  const auto absent =
      testing::run_moecheck({"compare", "cuda", "best", "--markdown", folder / "new/peers.md"});
  EXPECT_EQ(absent.exit_code, 2);
  EXPECT_THAT(read_text_file(folder / "new/peers.md"), AllOf(HasSubstr("could not run"), HasSubstr("--in")));
}

TEST(CompareCommand, PairsTwoRunsOfDifferentBackendsButNoPartitionWithItsWhole) {
  const testing::TemporaryFolder folder;
  const auto write = [&](const std::string& backend, double us, int64_t units) {
    StoredRun run = run_of({timed(backend, "x", us)});
    run.devices = {{.name = "GPU", .compute_units = units, .accelerator = true}};
    const std::filesystem::path file = folder / (backend + ".json");
    write_file_atomically(file, results_json(run));
    return file.string();
  };
  const std::string first = write("a", 30, 304);
  EXPECT_THAT(testing::run_moecheck({"compare", first, write("b", 20, 304)}).out,
              HasSubstr("B is 1.500 times as fast as A"));
  EXPECT_EQ(testing::run_moecheck({"compare", first, write("c", 20, 38)}).exit_code, 3);
  EXPECT_EQ(testing::run_moecheck({"compare", first, first, "--markdown", first}).exit_code, 2);
  EXPECT_THAT(testing::run_moecheck({"compare", first, first, "--commit-url", "javascript:x"}).err,
              HasSubstr("--commit-url takes"));
}

}  // namespace
}  // namespace moecheck
