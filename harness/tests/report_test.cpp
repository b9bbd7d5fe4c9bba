// The hardware table, ceilings, and what `report` makes of many runs. ci/browser tests the page itself.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases/files/atomic_file.h"
#include "cases/generate/outline.h"
#include "harness/bench/work.h"
#include "harness/runs/find_runs.h"
#include "harness/store/hardware_file.h"
#include "harness/store/run_file.h"
#include "reports/dashboard/dashboard.h"
#include "reports/dashboard/gates.h"
#include "reports/results_json.h"
#include "reports/standing.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Runs = std::vector<StoredRun>;
using enum Status;

std::optional<Device> rated(const Device& device) {
  return match_data_sheet(load_hardware().built_in, device).rated;
}

std::string row_of(const std::string& name, int64_t units = 0, const std::string& arch = "",
                   const std::string& pci_id = "") {
  return rated({.name = name, .arch = arch, .pci_id = pci_id, .compute_units = units})
      .value_or(Device{})
      .name;
}

TEST(HardwareTable, MatchesWholeNamesOnly) {
  EXPECT_EQ(row_of("NVIDIA H100 80GB HBM3", 132, "sm_90a"), "H100 SXM");
  EXPECT_EQ(row_of("NVIDIA_H20"), "H20");
  EXPECT_EQ(row_of(" nvidia\u00a0H200 "), "H200 SXM");
  EXPECT_EQ(row_of("NVIDIA GB200", 148), "GB200");
  EXPECT_EQ(row_of("NVIDIA GB300", 160), "GB300");
  for (const char* other : {"NVIDIA H100 NVL", "NVIDIA H200 NVL", "NVIDIA H800 PCIe", "sm_90", ""})
    EXPECT_EQ(row_of(other, 0, "sm_90"), "") << other;
  EXPECT_EQ(row_of("AMD Instinct MI350P", 256, "gfx950"), "");
}

TEST(HardwareTable, KnowsTheDevicesThatVllmIsTunedFor) {
  EXPECT_EQ(row_of("NVIDIA_A800-SXM4-80GB", 108, "sm_80"), "A800 SXM 80 GB");
  EXPECT_EQ(row_of("NVIDIA_GeForce_RTX_4090", 128, "sm_89"), "RTX 4090");
  EXPECT_EQ(row_of("NVIDIA_H800", 132, "sm_90"), "H800 SXM");
  EXPECT_EQ(row_of("NVIDIA_H20-3e", 78, "sm_90"), "H20-3e");
  EXPECT_EQ(row_of("NVIDIA_GB10", 48, "sm_121"), "GB10");
  EXPECT_EQ(row_of("AMD_Instinct_MI308X", 80, "gfx942"), "MI308X");
  EXPECT_EQ(row_of("AMD Radeon Graphics", 256, "gfx950", "0x75a0"), "MI350X");
}

TEST(HardwareTable, TellsPartsApartByUnitsAndPciIds) {
  EXPECT_EQ(row_of("AMD Instinct MI250X / MI250", 110, "gfx90a:sramecc+:xnack-"), "MI250X");
  EXPECT_EQ(row_of("AMD Instinct MI250X/MI250", 104, "gfx90a", "0x740c"), "");
  EXPECT_EQ(row_of("AMD Instinct MI250X/MI250"), "");
  EXPECT_EQ(row_of("AMD Radeon Graphics", 256, "gfx950", "0x75A3"), "MI355X");
  EXPECT_EQ(row_of("AMD Radeon Graphics", 256, "gfx950"), "");
  EXPECT_EQ(row_of("Another vendor's", 256, "npu3", "0x75a3"), "");
}

TEST(HardwareTable, GivesAPartitionItsShareOfThePeaksAlone) {
  const Device partition = rated({.name = "AMD Instinct MI300X", .compute_units = 38}).value();
  EXPECT_DOUBLE_EQ(partition.peaks.at("bf16").value, 1307.4e12 / 8);
  EXPECT_FALSE(partition.bandwidth || partition.link);
  EXPECT_EQ(row_of("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60), "60/132 of H100 SXM");
  EXPECT_EQ(row_of("NVIDIA H100 80GB HBM3 MIG 3g.40gb"), "");
}

TEST(HardwareTable, CitesItsSourcesAndMarksWhatIsUnconfirmed) {
  const HardwareTable table = load_hardware().built_in;
  for (const DataSheet& row : table.rows) {
    EXPECT_TRUE(has_ceilings(row.device) && !row.sources.empty()) << row.device.name;
    for (const std::string& key : row.sources) EXPECT_TRUE(table.sources.contains(key)) << key;
  }
  const Device b300 = rated({.name = "NVIDIA B300 SXM6 AC"}).value();
  EXPECT_EQ(b300.peaks.at("fp4").source, "data sheet: B300, unconfirmed");
  EXPECT_EQ(b300.peaks.at("fp8").source, "data sheet: B300");
}

TEST(Floors, NeverRestOnALowerBound) {
  Device device{.name = "NVIDIA B200",
                .bandwidth = Ceiling{7e12, "a read"},
                .peaks = {{"bf16", {1.7e15, "a GEMM"}}, {"fp8", {1e15, "mma.sync", true}}}};
  const Measurement work{
      .flops = 9e9, .bytes = 7e6, .number_type = multiplying_type(device, {"fp8", "bf16"})};
  EXPECT_FALSE(floor_us(device, work));
  fill_ceilings(device, rated(device).value());
  EXPECT_DOUBLE_EQ(floor_us(device, work).value(), 2);
  EXPECT_THAT(device.peaks.at("fp8").source, AllOf(HasSubstr("data sheet"), HasSubstr("mma.sync")));
  EXPECT_EQ(device.peaks.at("bf16").source, "a GEMM");

  const Measurement collective{.bytes = 7e6, .link_bytes = 9e6, .number_type = "bf16"};
  EXPECT_DOUBLE_EQ(floor_us(device, collective).value(), 10);
  EXPECT_EQ(limit_of(device, collective), "link");
}

TEST(Floors, AnOutlineCountsAsItsCaseDoes) {
  for (const char* text : {"bf16 tokens=3 load=zipf", "fp8_block intermediate=256 tp=2 shared=separate",
                           "nvfp4 ep=4 tokens=2 route=logits", "mxfp4 shared=gated route=router"}) {
    const Work outline = count_work(outline_layer(parse_case_line(text)), {});
    const Work real = count_work(generate(parse_case_line(text)).problem, {});
    EXPECT_EQ(outline.flops, real.flops) << text;
    EXPECT_EQ(outline.bytes, real.bytes) << text;
  }
}

TEST(Floors, AreCalculatedForADeviceThatIsNotHere) {
  // One token reads 8 experts of 3 * 2048 * 768 bf16 weights, which takes 9.44 us at 8000 GB/s.
  const auto done = testing::run_moecheck(
      {"report", "--arch", "GFX950", "--model", "qwen3-30b-a3b", "--scheme", "bf16", "--tokens", "1"});
  EXPECT_THAT(done.out, AllOf(HasSubstr("MI355X (gfx950): calculated"), HasSubstr(" 9.4 "))) << done.err;
  EXPECT_THAT(testing::run_moecheck({"report", "--arch", "gfx951"}).err, HasSubstr("gfx950"));
}

class Stored : public ::testing::Test {
 protected:
  std::string write(const fs::path& name, const std::string& text) const {
    create_directories((folder / name).parent_path());
    write_file_atomically(folder / name, text);
    return folder / name;
  }

  moecheck::StoredRun bench(const std::string& backend, std::vector<std::string> words) const {
    words.insert(words.begin(), {"bench", "bf16 hidden=64 intermediate=32", "--backend", backend, "--samples",
                                 "3", "--threads", "1", "--out", folder / "out"});
    const auto done = testing::run_moecheck(words);
    EXPECT_EQ(done.exit_code, 0) << done.out << done.err;
    return read_run(folder / "out");
  }

  testing::TemporaryFolder folder;
};

TEST_F(Stored, HardwareFilesSayWhatIsWrong) {
  const auto row = [&](const std::string& members) {
    return load_hardware(write("table.json", R"({"devices": [{"name": "X1", )" + members + "}]}"));
  };
  EXPECT_EQ(row(R"("Peak-TFLOPS": {"BF16": 2}, "pci_ids": "74A1")").given.rows.at(0).pci_ids.at(0), "0x74a1");
  EXPECT_REFUSED(row(R"("bandwith_gbs": 1)"), "bandwidth_gbs");
  EXPECT_REFUSED(row(R"("bandwidth_gbs": 3.3e12)"), "GB/s");
  EXPECT_REFUSED(row(R"("bandwidth_gbs": "3,350")"), "must be a number");
  EXPECT_REFUSED(row(R"("peak_tflops": {"bf16": 0})"), "above 0");
  EXPECT_REFUSED(row(R"("peak_tflops": {"e4m3": 1})"), "number type");
  EXPECT_REFUSED(row(R"("arch": "x")"), "device 1: it gives none");
  EXPECT_REFUSED(load_hardware(write("results.json", results_json({}))), "no device's ceilings");
}

TEST_F(Stored, BenchTakesCeilingsFromItsBackendAFileOrARun) {
  const std::string example = testing::build_dir() / "tests/plugins/example.so";
  const Device own = bench(example, {}).devices.at(0);
  EXPECT_THAT(own.bandwidth.value().source, HasSubstr("example's own layer of one token"));
  EXPECT_THAT(own.peaks.at("bf16").source, HasSubstr("example's own gemm in bf16"));

  const std::string table = write(
      "table.json", R"({"devices": [{"name": "host", "bandwidth_gbs": 2, "peak_tflops": {"bf16": 1000}}]})");
  const moecheck::StoredRun given = bench(example, {"--hardware", table});
  const Measurement& time = given.results.at(0).measurement.value();
  EXPECT_NEAR(time.floor_us.value(), time.bytes / 2e3, 1e-3);
  EXPECT_EQ(given.devices.at(0).bandwidth->source, "given in table.json: host");

  const Ceiling stored = bench(example, {"--hardware", folder / "out"}).devices.at(0).bandwidth.value();
  EXPECT_EQ(stored.value, 2e9);
  EXPECT_THAT(stored.source, HasSubstr("(stored "));
}

Outcome outcome_with(Status status) {
  if (status == Pass) return Passed(Verdict::BitExact, {1});
  return Failure{status == Fail ? FailureKind::WrongValues : FailureKind::Error};
}

// Each case is named by one letter.
StoredRun night(int day, const std::map<char, Status>& cases, const std::string& kind = "check") {
  StoredRun run{
      .kind = kind, .started = fmt::format("2025-01-{:02}T00:00:00Z", day), .suite = "s", .complete = true};
  for (const auto& [name, status] : cases)
    run.results.push_back(
        {.case_line = {name}, .backend = "b", .order = name, .outcome = outcome_with(status)});
  return run;
}

std::string letters(const std::vector<Sighting>& sightings) {
  std::string text;
  for (const Sighting& sighting : sightings)
    text += sighting.result->case_line + std::to_string(sighting.run);
  return text;
}

TEST(History, TheNewestResultStandsAndEarlierFailuresStayListed) {
  const Runs runs{night(1, {{'a', Fail}, {'b', Pass}, {'c', Crash}}), night(2, {{'a', Pass}, {'b', Fail}}),
                  night(3, {{'a', Pass}, {'b', Fail}})};
  const Standing standing = standing_of(runs);
  EXPECT_EQ(letters(standing.current), "a2b2");
  EXPECT_EQ(standing.current.at(1).failing_since, 1U);
  EXPECT_EQ(letters(standing.earlier_failures), "c0a0");
  EXPECT_FALSE(standing.earlier_failures.at(0).outcome);
  EXPECT_EQ(standing.earlier_failures.at(1).outcome, Pass);
}

TEST(History, NoLesserRunHidesAFailure) {
  const moecheck::StoredRun failed = night(1, {{'a', Fail}, {'b', Pass}, {'c', Pass}});
  moecheck::StoredRun cut = night(2, {{'b', Pass}, {'c', Pass}});
  cut.complete = false;
  for (const moecheck::StoredRun& later :
       {cut, night(2, {{'b', Pass}}), night(2, {{'a', Pass}, {'b', Pass}}, "bench")})
    EXPECT_THAT(make_dashboard({later, failed}, {}).headline, HasSubstr("1 failure"));
}

TEST(History, ARunOfOtherCasesRetiresNone) {
  Runs runs{night(1, {{'a', Fail}, {'b', Pass}}), night(2, {{'c', Pass}, {'d', Pass}})};
  runs[0].request = {"moecheck", "check", "--suite", "s", "--set", "experts=16", "--label", "one"};
  runs[1].request = {"moecheck", "check", "--suite", "s", "--label", "two"};
  EXPECT_EQ(letters(standing_of(runs).current), "a0b0c1d1");
  runs[0].request = {"moecheck", "check", "--label=one", "--suite", "s"};
  EXPECT_EQ(letters(standing_of(runs).current), "c1d1");
  const Runs baselines = find_runs({testing::source_dir() / "backends/cuda/baselines"});
  size_t results = 0;
  for (const moecheck::StoredRun& run : baselines) results += run.results.size();
  EXPECT_EQ(make_dashboard(baselines, {}).current.results.size(), results);
}

TEST(History, ANightThatCheckedNothingIsNotGreen) {
  const moecheck::StoredRun passed = night(1, {{'a', Pass}});
  EXPECT_THAT(make_dashboard({passed, night(2, {})}, {}).html,
              AllOf(HasSubstr("<h1 class=\"bad\">"), HasSubstr("checked nothing.")));
  EXPECT_THAT(make_dashboard({passed, night(2, {}), night(3, {{'a', Pass}})}, {}).html,
              HasSubstr("<h1 class=\"good\">"));
}

moecheck::StoredRun timed_night(int day, double us, int64_t units = 304) {
  moecheck::StoredRun run = night(day, {{'a', Pass}}, "bench");
  run.devices = {{.name = "GPU", .compute_units = units, .accelerator = true}};
  run.results[0].device = "GPU";
  run.results[0].measurement = Measurement{.median_us = us, .samples_us = std::vector(20, us)};
  return run;
}

TEST(History, ASlowdownIsFoundPastAThrottledNightButNotAcrossPartitions) {
  Runs runs{timed_night(1, 100), timed_night(2, 150), timed_night(3, 120)};
  runs[1].results[0].measurement->throttled = true;
  EXPECT_EQ(make_dashboard(runs, {}).headline, "1 slowdown");
  EXPECT_THAT(make_dashboard({timed_night(1, 100), timed_night(2, 800, 38)}, {}).headline,
              Not(HasSubstr("slowdown")));
}

TEST_F(Stored, ASlowdownStandsOnThePageUntilTheGateAcceptsIt) {
  write("1/results.json", results_json(timed_night(1, 100)));
  write("2/results.json", results_json(timed_night(2, 2500)));
  write("3/results.json", results_json(timed_night(3, 2500)));
  const auto headline = [&] { return make_dashboard(find_runs({folder.path()}), {}).headline; };
  const auto gate = [&](const char* night, const char* option) {
    return testing::run_moecheck({"gate", folder / "base", folder / night, option}).exit_code;
  };
  EXPECT_EQ(headline(), "1 slowdown");
  ASSERT_EQ(gate("1", "--accept"), 0);
  EXPECT_EQ(gate("3", "-v"), 1);
  EXPECT_EQ(headline(), "1 slowdown");
  ASSERT_EQ(gate("2", "--accept"), 0);
  EXPECT_EQ(gate("3", "-v"), 0);
  EXPECT_THAT(headline(), HasSubstr("No failure"));
}

TEST(Gates, KeepThePageFromBeingGreenAsTheGateWouldNot) {
  Runs runs{night(1, {{'a', Pass}, {'b', Pass}}), night(2, {{'a', Pass}})};
  runs[0].accepted = true;
  EXPECT_EQ(make_dashboard(runs, {}).headline, "The gate failed: No longer checked");
  runs.push_back(night(3, {{'a', Pass}}));
  runs[1].accepted = true;
  EXPECT_THAT(make_dashboard(runs, {}).headline, HasSubstr("No failure"));
}

TEST(Gates, JudgeOnlyRunsThatRepeatTheirBaseline) {
  Runs runs{timed_night(1, 100), timed_night(2, 100), timed_night(3, 100, 38), night(4, {{'a', Pass}})};
  runs[0].accepted = true;
  EXPECT_EQ(gate_newest_runs(runs, standing_of(runs), {}).gates.at(0).run, 1U);
  runs.push_back(night(5, {}, "bench"));  // its GPU is gone
  const GatedRun gate = gate_newest_runs(runs, standing_of(runs), {}).gates.at(0);
  EXPECT_EQ(gate.run, 4U);
  EXPECT_EQ(gate.report.outcome(), GateOutcome::Failed);
}

TEST(Gates, TellKnownFailuresFromNewOnes) {
  const DashboardOptions options{
      .rules = {.known = std::vector<KnownFailure>{{.reason = "r", .backend = "b", .case_words = "a"}}}};
  EXPECT_EQ(make_dashboard({night(1, {{'a', Fail}, {'b', Pass}})}, {}, options).headline,
            "1 passed, with 1 known failure and no new one");
  EXPECT_EQ(make_dashboard({night(1, {{'a', Fail}, {'b', Fail}})}, {}, options).headline, "1 new failure");
  EXPECT_EQ(make_dashboard({night(1, {{'a', Crash}, {'b', Pass}})}, {}, options).headline, "1 failure");
}

TEST(History, TwoPartsOfOneNameShareNoTrend) {
  Runs runs{timed_night(1, 100), timed_night(2, 200)};
  runs[0].devices[0].pci_id = "0x75a3";
  runs[1].devices[0].pci_id = "0x75a0";
  EXPECT_EQ(make_dashboard(runs, {}).headline, "No failure in 2 checked results");
}

TEST_F(Stored, ReportTakesTheGatesBaselineAndThreshold) {
  const std::string first = write("1/results.json", results_json(timed_night(1, 100)));
  const std::string second = write("2/results.json", results_json(timed_night(2, 110)));
  const auto report = [&](const std::string& threshold) {
    return testing::run_moecheck(
               {"report", second, "--baseline", first, "--threshold", threshold, "--out", folder / "page"})
        .out;
  };
  EXPECT_THAT(report("3"), HasSubstr("2 runs. 1 slowdown."));
  EXPECT_THAT(report("12%"), HasSubstr("No failure"));
  write("2/results.json", results_json(timed_night(2, 100, 38)));
  EXPECT_THAT(report("3"), HasSubstr("The gate did not pass: Cannot be judged"));
}

TEST_F(Stored, ReportKeepsTheFilesThatItReplaces) {
  const std::string run = write("run/results.json", results_json(timed_night(1, 100)));
  write("page/results.csv", "mine");
  for (int time = 0; time < 2; ++time)
    EXPECT_EQ(testing::run_moecheck({"report", run, "--out", folder / "page"}).exit_code, 0);
  EXPECT_EQ(read_text_file(folder / "page/earlier/1-results.csv"), "mine");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "page/earlier"), {}), 1);
}

TEST_F(Stored, RunsAreFoundOnceAndShardsGiveWayToTheirWhole) {
  const auto shard = [&](int day, int index, char name) {
    moecheck::StoredRun run = night(day, {{name, Pass}});
    run.results[0].output_hash = std::to_string(day);
    run.shard = index;
    run.shards = 2;
    write(fmt::format("{}/shards/{}/results.json", day, index), results_json(run));
    return run.results[0];
  };
  moecheck::StoredRun whole = night(1, {});
  whole.results = {shard(1, 0, 'a'), shard(1, 1, 'b')};
  write("1/check/results.json", results_json(whole));
  write("copy.json", results_json(whole));
  write("suite.json", R"({"format": 1, "cases": ["bf16"]})");
  shard(2, 1, 'b');

  const Runs runs = find_runs({folder.path()});
  ASSERT_EQ(runs.size(), 2U);
  EXPECT_TRUE(runs[0] == whole);
  EXPECT_THAT(runs[1].unmet, ::testing::Contains(Unmet{UnmetKind::ShardsMissing, "", "0/2", 1}));

  const auto done = testing::run_moecheck({"report", folder.path(), "--out", folder / "page"});
  EXPECT_THAT(done.out, HasSubstr("2 runs. Incomplete")) << done.err;
  EXPECT_THAT(read_text_file(folder / "page/metrics.txt"), HasSubstr("suite=\"s\"} 0"));
  EXPECT_REFUSED(find_runs({folder / "page"}), "no results.json");
}

}  // namespace
}  // namespace moecheck
