#include "reports/gate/gate.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "cases/files/atomic_file.h"
#include "harness/median.h"
#include "harness/store/known_failures_file.h"
#include "harness/store/run_file.h"
#include "reports/exports/exports.h"
#include "reports/gate/gate_text.h"
#include "reports/gate/known_scopes.h"
#include "reports/results_json.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::ThrowsMessage;
using Found = GateFinding::Kind;
using Speed = TimeChange::Kind;
using StoredRun = moecheck::StoredRun;  // in a test's body, Run is GoogleTest's

Measurement timed(std::vector<double> samples_us) {
  Measurement measurement{
      .samples_us = samples_us, .timer = "device events", .graph = true, .cold_cache = true};
  measurement.median_us = median_of(std::move(samples_us));
  return measurement;
}

Measurement steady(double us) {
  std::vector<double> samples(40);
  for (size_t i = 0; i < samples.size(); ++i) samples[i] = us * (0.998 + 0.001 * static_cast<double>(i % 5));
  return timed(samples);
}

Result passing(int tokens) {
  return {.case_line = fmt::format("fp8_block tokens={} v=1", tokens),
          .backend = "mine",
          .tactic = "default",
          .device = "Big GPU",
          .scheme = "fp8_block",
          .outcome = Passed(Verdict::BitExact, {tokens}),
          .output_hash = "aa",
          .deterministic = true,
          .rows = tokens,
          .checks = {"output-guards", "rerun"}};
}

Result failing(int tokens) {
  Result result = passing(tokens);
  result.outcome =
      Failure{.verdict = Verdict::BitExact,
              .stage = "gemm2",
              .place = ErrorPlace{.wrong = 16, .compared = 64, .rows = {1, 3, 3}, .columns = {16, 48, 63}},
              .size = {0.1},
              .patterns = {{PatternKind::LastColumnTile, {16}}}};
  return result;
}

StoredRun check_run(std::vector<Result> results = {passing(1), passing(16)}) {
  return {.version = "1",
          .kind = "check",
          .complete = true,
          .backends = {{.name = "mine", .version = "1.0", .device = "Big GPU"}},
          .devices = {{.name = "Big GPU",
                       .arch = "sm_90",
                       .driver = "550",
                       .pci_id = "0x1",
                       .compute_units = 132,
                       .accelerator = true}},
          .results = std::move(results)};
}

StoredRun bench_run(double second_us = 200) {
  StoredRun run = check_run();
  run.kind = "bench";
  run.results[0].measurement = steady(100);
  run.results[1].measurement = steady(second_us);
  return run;
}

StoredRun on_device(StoredRun run, const Device& device) {
  run.devices = {device};
  for (Result& result : run.results) result.device = device.name;
  return run;
}

std::vector<Found> found(const StoredRun& baseline, const StoredRun& run, const GateRules& rules = {}) {
  std::vector<Found> kinds;
  for (const GateFinding& finding : compare_runs(baseline, run, rules).findings)
    kinds.push_back(finding.kind);
  std::ranges::sort(kinds);
  return kinds;
}

std::string told(const StoredRun& baseline, const StoredRun& run, const GateRules& rules = {}) {
  return gate_text(compare_runs(baseline, run, rules), true);
}

Failure& failure_of(Result& result) { return *result.outcome.failure(); }

using Edit = void (*)(Result&);

StoredRun edited(StoredRun run, Edit edit) {
  edit(run.results.back());
  return run;
}

GateRules knowing(const std::string& entries, const std::string& format = "1") {
  const testing::TemporaryFolder folder;
  write_file_atomically(folder / "known.json",
                        R"({"format": )" + format + R"(, "failures": [)" + entries + "]}");
  return {.known = read_known_failures(folder / "known.json")};
}

TEST(Gate, PassesTheSameResultsInAnyOrderAndNewOnes) {
  EXPECT_THAT(found(bench_run(), bench_run()), IsEmpty());
  EXPECT_THAT(
      told(check_run(), check_run({passing(16), passing(3), passing(1)})),
      AllOf(HasSubstr("Checked in both: 2 results. Only in the run: 1."), HasSubstr("Gate: passed.\n")));
}

TEST(Gate, FailsOnANewFailureOfAnyKind) {
  for (const FailureKind kind : all_values(FailureKind{})) {
    StoredRun run = check_run();
    run.results[1].outcome = Failure{kind};
    EXPECT_THAT(found(check_run(), run), ElementsAre(Found::NewFailure));
  }
  EXPECT_THAT(told(check_run(), check_run({passing(1), passing(16), failing(3)})),
              HasSubstr("Gate: FAILED. New failures (1)."));
}

TEST(Gate, ExcusesOnlyTheSameFailureAsTheBaselines) {
  const StoredRun baseline = check_run({passing(1), failing(16)});
  EXPECT_THAT(told(baseline, baseline), HasSubstr("Gate: passed. Failing as in the baseline (1)."));
  EXPECT_THAT(found(baseline, baseline, knowing("")), ElementsAre(Found::NewFailure));
  EXPECT_THAT(found(baseline, check_run()), ElementsAre(Found::Fixed));
  for (const Edit edit : std::initializer_list<Edit>{
           [](Result& r) { failure_of(r).stage = "gemm1"; },
           [](Result& r) { failure_of(r).patterns.push_back({PatternKind::Nans}); },
           [](Result& r) { failure_of(r).place->wrong = 64; },
           [](Result& r) { failure_of(r).size.relative = 0.2; }, [](Result& r) { r.output_hash = "bb"; },
           [](Result& r) { failure_of(r).verdict = Verdict::Property; },
           [](Result& r) { failure_of(r).kind = FailureKind::Error; }}) {
    EXPECT_THAT(found(baseline, edited(baseline, edit)), ElementsAre(Found::NewFailure));
  }
}

TEST(Gate, AllowsAFailureToVaryOnlyWhereItsResultMay) {
  StoredRun baseline = check_run({passing(1), failing(16)});
  const Edit other_bits = [](Result& r) { r.output_hash = "bb"; };
  const Edit wider = [](Result& r) { failure_of(r).place->wrong = 17; };
  EXPECT_THAT(found(on_device(baseline, {.name = "CPU A"}),
                    on_device(edited(baseline, other_bits), {.name = "CPU B"})),
              ElementsAre(Found::Change, Found::OldFailure));
  baseline.results[1].deterministic = false;
  EXPECT_THAT(found(baseline, edited(baseline, other_bits)), ElementsAre(Found::OldFailure));
  EXPECT_THAT(found(baseline, edited(baseline, wider)), ElementsAre(Found::NewFailure));
  failure_of(baseline.results[1]).verdict = Verdict::Bounded;
  EXPECT_THAT(found(baseline, edited(baseline, wider)), ElementsAre(Found::OldFailure));
  failure_of(baseline.results[1]).patterns.clear();
  EXPECT_THAT(found(baseline, edited(baseline, wider)), ElementsAre(Found::NewFailure));
}

TEST(Gate, KnowsACrashAgainAtAnotherAddress) {
  const auto crash = [](const char* message) {
    StoredRun run = check_run();
    run.results[1].outcome = quoting(FailureKind::Error, message);
    return run;
  };
  const StoredRun baseline = crash("error 700 at 0x7f10\nits last output:\npid 5");
  EXPECT_THAT(found(baseline, crash("error 700 at 0x7fe8\nits last output:\npid 9")),
              ElementsAre(Found::OldFailure));
  EXPECT_THAT(found(baseline, crash("error 716 at 0x7f10\nits last output:\npid 5")),
              ElementsAre(Found::NewFailure));
}

TEST(Gate, HoldsOnlyADeterministicBackendToItsBits) {
  StoredRun baseline = check_run();
  StoredRun run = edited(baseline, [](Result& r) { r.output_hash = "bb"; });
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::ChangedBits));
  run.results[1].deterministic = false;
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::WeakerCheck));
  baseline.results[1].deterministic = false;
  EXPECT_THAT(found(baseline, run), IsEmpty());
}

TEST(Gate, FailsOnACaseThatIsNoLongerChecked) {
  for (const StoredRun& baseline : {check_run(), check_run({passing(1), failing(16)})}) {
    for (const StoredRun& run :
         {check_run({passing(1)}), edited(check_run(), [](Result& r) { r.outcome = Unsupported{}; }),
          edited(check_run(), [](Result& r) { r.outcome = Skipped{}; })}) {
      EXPECT_THAT(found(baseline, run), ElementsAre(Found::LostCoverage));
      EXPECT_THAT(found(run, check_run({passing(1)})), IsEmpty());
    }
  }
}

TEST(Gate, NamesABackendThatIsGoneOnce) {
  StoredRun baseline = check_run({passing(1), passing(2), passing(3)});
  baseline.results[1].backend = baseline.results[2].backend = "other";
  StoredRun run = check_run({passing(1)});
  run.backends.push_back({.name = "other", .problem = "no driver"});
  EXPECT_THAT(told(baseline, run), AllOf(HasSubstr("the baseline checked 2 results"), HasSubstr("no driver"),
                                         HasSubstr("FAILED. No longer checked (1).")));
  run.kind = "fuzz";
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::LostCoverage));
}

TEST(Gate, FailsOnWeakerChecking) {
  const StoredRun baseline =
      edited(check_run(), [](Result& r) { r.outcome = Passed(Verdict::BitExact, {16, 0, 0.02}); });
  for (const Edit edit : std::initializer_list<Edit>{
           [](Result& r) { r.outcome.passed()->verdict = Verdict::Bounded; },
           [](Result& r) { r.outcome.passed()->verdict = Verdict::Property; },
           [](Result& r) { --r.outcome.passed()->evidence.rows; }, [](Result& r) { r.checks.pop_back(); },
           [](Result& r) { r.outcome.passed()->evidence.bound_width = 0.03; },
           [](Result& r) { r.declared = {"an FP8 sum"}; }}) {
    EXPECT_THAT(found(baseline, edited(baseline, edit)), ElementsAre(Found::WeakerCheck));
    EXPECT_THAT(found(edited(baseline, edit), baseline), IsEmpty());
  }
  EXPECT_THAT(found(baseline, edited(baseline, [](Result& r) { r.checks.back() = "deterministic"; })),
              IsEmpty());
}

TEST(Gate, TakesAProbeForAStrongerVerdictThanABound) {
  const auto judged_by = [](Verdict verdict) {
    StoredRun run = check_run();
    run.results[1].outcome.passed()->verdict = verdict;
    return run;
  };
  EXPECT_THAT(found(judged_by(Verdict::Probe), judged_by(Verdict::Bounded)), ElementsAre(Found::WeakerCheck));
  EXPECT_THAT(found(judged_by(Verdict::Bounded), judged_by(Verdict::Probe)), IsEmpty());
}

TEST(Gate, CountsOnAnIdentifiedProfileOnlyIfTheBackendIsDeterministic) {
  StoredRun baseline =
      edited(check_run(), [](Result& r) { r.identified = {.profile = "{}", .bound_before = 0.08}; });
  StoredRun run = edited(check_run(), [](Result& r) { r.outcome = Passed(Verdict::Bounded, {16, 0, 0.08}); });
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::WeakerCheck));
  baseline.results[1].deterministic = false;
  EXPECT_THAT(found(baseline, run), IsEmpty());
  run.results[1].outcome.passed()->evidence.bound_width = 0.2;
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::WeakerCheck));
}

TEST(Gate, ExemptsOnlyAFuzzRunFromCoverage) {
  StoredRun baseline = check_run();
  StoredRun run = check_run({passing(1), passing(7)});
  baseline.results[1].group = run.results[1].group = "fuzz";
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::LostCoverage));
  run.kind = "fuzz";
  EXPECT_THAT(found(baseline, run), IsEmpty());
  baseline.kind = "fuzz";
  EXPECT_THAT(found(baseline, run), IsEmpty());
  EXPECT_THAT(found(baseline, check_run()), ElementsAre(Found::Obstacle));
  run.results = {passing(1), failing(7)};
  run.results[0].output_hash = "bb";
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::NewFailure, Found::ChangedBits));
}

TEST(Gate, HoldsAFuzzRunToEachBackendAndToNoTimes) {
  StoredRun baseline = edited(check_run(), [](Result& r) { r.backend = "other"; });
  baseline.backends.push_back({.name = "other"});
  baseline.kind = "fuzz";
  const StoredRun run = edited(baseline, [](Result& r) { r.outcome = Skipped{}; });
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::LostCoverage));
  EXPECT_THAT(gate_text(judge_as_baseline(run, {}), false), HasSubstr("checked nothing    other"));
  EXPECT_EQ(
      compare_runs(bench_run(), edited(baseline, [](Result& r) { r.case_line += " seed=1"; }), {}).outcome(),
      GateOutcome::Undecided);
}

TEST(Gate, FailsAFuzzRunThatCheckedNextToNothing) {
  StoredRun baseline = check_run();
  baseline.kind = "fuzz";
  StoredRun run = baseline;
  run.results = {passing(0)};
  EXPECT_EQ(compare_runs(baseline, run, {}).outcome(), GateOutcome::Failed);
  for (int tokens = 20; tokens < 40; ++tokens) baseline.results.push_back(passing(tokens));
  run.results = {passing(3)};
  EXPECT_THAT(found(baseline, run), ElementsAre(Found::LostCoverage));
}

TEST(Gate, RefusesATimeFarUnderATrueFloor) {
  StoredRun run = bench_run();
  run.devices[0].bandwidth = Ceiling{1e12};
  run.results[0].measurement->bytes = 9e8;
  EXPECT_EQ(judge_as_baseline(run, {}).outcome(), GateOutcome::Undecided);
  run.results[0].measurement->cold_cache = false;
  EXPECT_EQ(judge_as_baseline(run, {}).outcome(), GateOutcome::Passed);
}

TEST(Gate, NeverPassesOrAcceptsPartOfARun) {
  std::vector<StoredRun> parts(5, check_run({passing(1)}));
  parts[0].complete = false;
  parts[1].shards = 2;
  parts[2].results[0].outcome = Unsupported{};
  parts[3].results[0].outcome = Passed(Verdict::Property, {});
  parts[4].results[0].outcome = Passed(Verdict::Bounded, {1, 256, 0.7});
  for (const StoredRun& part : parts) {
    EXPECT_EQ(compare_runs(part, part, {}).outcome(), GateOutcome::Undecided);
    EXPECT_EQ(compare_runs(part, check_run(), {}).outcome(), GateOutcome::Undecided);
    EXPECT_EQ(judge_as_baseline(part, {}).outcome(), GateOutcome::Undecided);
  }
  EXPECT_THAT(found(check_run(), parts[0]), ElementsAre(Found::Obstacle));
  parts[0].results.push_back(failing(16));
  EXPECT_EQ(compare_runs(check_run(), parts[0], {}).outcome(), GateOutcome::Failed);
  StoredRun unmet = check_run();
  unmet.unmet = {{UnmetKind::RequiredNotProved, "mine", "bf16"}};
  EXPECT_THAT(told(unmet, unmet), AllOf(HasSubstr("bf16 is required"), HasSubstr("Gate: FAILED")));
}

TEST(Gate, MatchesDevicesByModel) {
  const Device gpu = check_run().devices[0];
  Device other = gpu;
  other.name = "Big GPU VF";
  EXPECT_THAT(found(bench_run(), on_device(bench_run(220), other)),
              ElementsAre(Found::Slowdown, Found::Change));
  other.pci_id = "0x2";
  EXPECT_THAT(found(check_run(), on_device(check_run(), other)), ElementsAre(Found::Obstacle));
  Device partition = gpu;
  partition.compute_units = 66;
  EXPECT_THAT(found(bench_run(), on_device(bench_run(), partition)),
              ElementsAre(Found::Obstacle, Found::RefusedTiming, Found::RefusedTiming));

  const Device processor{.name = "CPU A"};
  const StoredRun other_bits = edited(check_run(), [](Result& r) { r.output_hash = "bb"; });
  EXPECT_THAT(found(check_run(), on_device(check_run(), processor)),
              ElementsAre(Found::Obstacle, Found::Change));
  EXPECT_THAT(found(on_device(other_bits, {.name = "CPU B"}), on_device(check_run(), processor)),
              ElementsAre(Found::Change));
}

TEST(Gate, HoldsEachOfSeveralModelsToItself) {
  StoredRun both = bench_run();
  both.devices.push_back({.name = "Small GPU", .accelerator = true});
  for (Result result : bench_run(900).results) {
    result.device = "Small GPU";
    both.results.push_back(result);
  }
  EXPECT_THAT(found(both, both), IsEmpty());
  EXPECT_THAT(told(both, bench_run()),
              AllOf(HasSubstr("mine on Small GPU"), HasSubstr("FAILED. No longer checked (1).\n")));
}

TEST(Gate, ShowsWhatChangedAndFollowsANewDefaultTactic) {
  StoredRun run = bench_run(240);
  run.backends[0].version = "2.0";
  run.devices[0].driver = "580";
  run.results[1].tactic = "wide";
  EXPECT_THAT(told(bench_run(), run),
              AllOf(HasSubstr("1.0 -> 2.0"), HasSubstr("550 -> 580"), HasSubstr("default -> wide"),
                    HasSubstr("+20.0%, from 200.0 to 240.0 µs"), HasSubstr("FAILED. Slowdowns (1).\n")));
  StoredRun two_tactics = check_run({passing(1), passing(1)});
  two_tactics.results[1].tactic = "wide";
  EXPECT_THAT(found(two_tactics, check_run({passing(1)})), ElementsAre(Found::LostCoverage));
}

TEST(Gate, DoesNotPassTimesThatItCannotCompare) {
  for (const Edit edit : std::initializer_list<Edit>{[](Result& r) { r.measurement.reset(); },
                                                     [](Result& r) { r.measurement->timer = "host clock"; },
                                                     [](Result& r) { r.measurement->cold_cache = false; },
                                                     [](Result& r) { r.measurement->graph = false; },
                                                     [](Result& r) { r.measurement->throttled = true; },
                                                     [](Result& r) { r.measurement = timed({200, 200}); },
                                                     [](Result& r) { r.measurement->samples_us.clear(); },
                                                     [](Result& r) { r.measurement = timed({0, 0, 0}); },
                                                     [](Result& r) { r.measurement->median_us *= 2; }}) {
    const StoredRun run = edited(bench_run(), edit);
    EXPECT_THAT(found(bench_run(), run), ElementsAre(Found::RefusedTiming));
    EXPECT_THAT(told(run, bench_run()), HasSubstr("Gate: NOT PASSED"));
  }
  const StoredRun throttled = edited(bench_run(), [](Result& r) { r.measurement->throttled = true; });
  EXPECT_EQ(judge_as_baseline(throttled, {}).outcome(), GateOutcome::Undecided);
}

TEST(KnownFailures, MatchOnTheDiagnosis) {
  const GateRules rules = knowing(R"({"reason": "tail bug", "backend": "Mine", "case": "FP8-Block tokens=1*",
      "stage": "gemm2", "pattern": "the last tile of * columns",}, // and no more
      )");
  const StoredRun run = check_run({passing(1), failing(16)});
  EXPECT_THAT(told(check_run(), run, rules),
              AllOf(HasSubstr("tail bug"), HasSubstr("1 of them not as in the baseline"),
                    HasSubstr("Gate: passed. Known failures (1).")));
  EXPECT_THAT(told(check_run(), check_run(), rules),
              AllOf(HasSubstr("Passing now (1)"), HasSubstr("tail bug")));
  for (const Edit edit : std::initializer_list<Edit>{
           [](Result& r) { failure_of(r).stage = "gemm1"; },
           [](Result& r) { failure_of(r).patterns = {{PatternKind::Nans}}; },
           [](Result& r) { r.outcome = Failure{}; },
           [](Result& r) { r.outcome = Failure{FailureKind::Hang}; }, [](Result& r) { r.backend = "mine2"; },
           [](Result& r) { r.case_line = "fp8_block_fnuz tokens=16"; }}) {
    EXPECT_THAT(told(check_run({passing(1)}), edited(run, edit), rules),
                HasSubstr("FAILED. New failures (1)."));
  }
  const GateRules by_message = knowing(R"({"reason": "r", "backend": "mine", "message": "*is wrong"})");
  EXPECT_THAT(found(check_run(), run, by_message), ElementsAre(Found::NewFailure));
}

TEST(KnownFailures, TakeTheEntryThatTheGateOffers) {
  const StoredRun run = check_run({passing(1), failing(16)});
  KnownFailure entry = entry_for(run.results[1]);
  EXPECT_THAT(told(check_run(), run), HasSubstr(entry_json(entry)));
  EXPECT_REFUSED(knowing(entry_json(entry)), "failure 1: it needs a 'reason'");
  entry.reason = "it is \"known\"";
  EXPECT_THAT(found(check_run(), run, knowing(entry_json(entry))), ElementsAre(Found::KnownFailure));
  EXPECT_THAT(found(run, edited(run, [](Result& r) { r.output_hash = "bb"; }), knowing(entry_json(entry))),
              ElementsAre(Found::NewFailure));
}

// The work of a gate is the number of entries that it holds against results, which is counted and not timed.
TEST(KnownFailures, AreLookedUpByTheirCase) {
  std::vector<KnownFailure> entries(300);
  for (int tokens = 0; tokens < 300; ++tokens) entries[tokens] = entry_for(failing(tokens));
  entries.push_back({.backend = "mi*", .case_words = "FP8-block tokens=2*"});
  const KnownScopes scopes(entries);
  EXPECT_THAT(scopes.covering(passing(7)), ElementsAre(7));
  EXPECT_THAT(scopes.covering(passing(25)), ElementsAre(25, 300));
  EXPECT_THAT(scopes.covering(passing(3000)), IsEmpty());
}

TEST(KnownFailures, RefuseWhatWouldHideOtherFaults) {
  EXPECT_REFUSED(knowing(R"({"reason": "r", "backend": "b", "stage": "out", "pattern": "*"})"),
                 "would hide any fault");
  EXPECT_REFUSED(knowing(R"({"reason": "r", "message": "m"})"), "'backend'");
  EXPECT_REFUSED(knowing(R"({"patern": "p"})"), "'pattern'");
  EXPECT_REFUSED(knowing(R"({"status": "unsupported"})"), "unknown status");
  EXPECT_REFUSED(knowing(R"({"case": 16})"), "must be text");
}

TEST(KnownFailures, ReadTheirFormatAsANumber) {
  EXPECT_NO_THROW(knowing("", "1.0"));
  EXPECT_REFUSED(knowing("", "2"), "it has format 2");
  EXPECT_REFUSED(knowing("", "NaN"), "must be a whole number");
}

TEST(Slowdown, MustBeSignificantAndOverTheThreshold) {
  EXPECT_EQ(compare_times(steady(100), steady(102.9), 1, {.process_noise = 0}).kind, Speed::Same);
  EXPECT_EQ(compare_times(steady(100), steady(103.1), 1, {.process_noise = 0}).kind, Speed::Slower);
  EXPECT_EQ(compare_times(steady(100), steady(104), 6).kind, Speed::Slower);
  EXPECT_EQ(compare_times(steady(100), steady(104), 300).kind, Speed::Unsure);
  EXPECT_EQ(compare_times(steady(100), steady(108), 6, {.threshold = 0.1}).kind, Speed::Same);
  EXPECT_EQ(compare_times(steady(100), steady(90), 6).kind, Speed::Faster);
  EXPECT_EQ(compare_times(timed({70, 100, 130}), timed({75, 106, 135}), 6).kind, Speed::Unsure);
  EXPECT_THAT(compare_times(timed({70, 100, 130}), timed({90, 150, 190}), 6).refusal,
              HasSubstr("too few or too scattered"));
}

TEST(Slowdown, UsesTheQuantilesOfStudentsT) {
  // The 99.9% points of 2 and of 4 degrees of freedom, from the tables.
  const Measurement three = timed({std::exp(-0.01), 1, std::exp(0.01)});
  const double error = std::sqrt(std::numbers::pi / 2 * 1e-4 / 3);
  EXPECT_NEAR(std::log1p(least_slowdown(three, timed({1, 1, 1}), 1, {0, 0})) / error, 22.327, 0.01);
  EXPECT_NEAR(std::log1p(least_slowdown(three, three, 1, {0, 1e-6})) / error / std::numbers::sqrt2, 7.173,
              0.01);
}

TEST(Slowdown, IsNotHiddenByOneDisturbedBlock) {
  std::vector<double> samples = steady(106).samples_us;
  std::fill_n(samples.begin(), 4, 900);
  EXPECT_EQ(compare_times(steady(100), timed(samples), 6).kind, Speed::Slower);
}

TEST(Slowdown, SeesBetweenATimersTicks) {
  const auto ticks = [](int of_twenty_one) {
    std::vector<double> samples(100, 20);
    for (int i = 0; i < of_twenty_one; ++i) samples[i * 37 % 100] = 21;
    return timed(samples);
  };
  const TimeChange change = compare_times(ticks(45), ticks(55), 6);
  EXPECT_EQ(change.kind, Speed::Same);
  EXPECT_NEAR(change.before_us, 20.45, 1e-9);
}

// Gates on six of the points from 35 to 500 µs of an H100. Their samples are blocks of the recorded ones, so
// that neighbours stay alike, times a factor for the process and point, and in ticks of the timer.
class SimulatedDevice {
 public:
  SimulatedDevice(double process_noise, double tick_us) : process_noise_(process_noise), tick_us_(tick_us) {
    const StoredRun recorded = read_run(testing::source_dir() / "reports/tests/h100-grid.json");
    for (const Result& result : recorded.results) {
      const double us = result.measurement->median_us;
      if (us > 35 && us < 500) points_.push_back(result.measurement->samples_us);
    }
  }

  struct Rates {
    double false_alarms = 0;
    double all_slow = 0;
    double one_slow = 0;
  };

  Rates rates(int gates) {
    Rates rates;
    for (int gate = 0; gate < gates; ++gate) {
      bool alarm = false;
      bool caught = false;
      for (int point = 0; point < kPoints; ++point) {
        const std::vector<double>& recorded = points_[(gate * kPoints + point + gate / 10) % points_.size()];
        const Measurement baseline = measure(recorded, 1);
        const Speed same = compare_times(baseline, measure(recorded, 1), kPoints).kind;
        alarm |= same == Speed::Slower || same == Speed::Refused;
        const bool slower = compare_times(baseline, measure(recorded, 1.05), kPoints).kind == Speed::Slower;
        caught |= slower;
        rates.one_slow += slower ? 1.0 / gates / kPoints : 0;
      }
      rates.false_alarms += alarm ? 1.0 / gates : 0;
      rates.all_slow += caught ? 1.0 / gates : 0;
    }
    return rates;
  }

 private:
  static constexpr int kPoints = 6;

  double uniform() { return (static_cast<double>(random_()) + 0.5) * 0x1p-32; }

  Measurement measure(const std::vector<double>& recorded, double slowdown) {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    const double factor =
        slowdown * std::exp(process_noise_ * radius * std::cos(2 * std::numbers::pi * uniform()));
    std::vector<double> samples(100);
    for (size_t i = 0, from = 0; i < samples.size(); ++i, ++from) {
      if (i % 10 == 0) from = random_();
      samples[i] = tick_us_ * std::floor(factor * recorded[from % recorded.size()] / tick_us_ + uniform());
    }
    return timed(samples);
  }

  double process_noise_;
  double tick_us_;
  std::vector<std::vector<double>> points_;
  std::mt19937 random_{1};
};

TEST(Slowdown, KeepsItsRatesOnASimulatedDevice) {
  constexpr int kGates = 100;
  for (const double tick_us : {0.032, 1.0}) {
    const SimulatedDevice::Rates rates = SimulatedDevice(SlowdownRule().process_noise, tick_us).rates(kGates);
    EXPECT_LT(rates.false_alarms, 0.015);
    EXPECT_GT(rates.all_slow, 0.985);
    EXPECT_GT(rates.one_slow, 0.8);
  }
}

TEST(GateText, KeepsTheFilesTextInCodeSpans) {
  StoredRun run = check_run({passing(1), failing(16)});
  run.label = "@all";
  run.results[1].outcome = quoting(FailureKind::Error, "a `b` ``c``\n\n# @all\x1b[2J\r/close`");
  const GateReport report = compare_runs(check_run(), run, {});
  EXPECT_THAT(gate_markdown(report), AllOf(HasSubstr("- run: `@all, check`\n"),
                                           HasSubstr("``` a `b` ``c``  # @all?[2J?/close` ```\n")));
  EXPECT_THAT(gate_text(report, true), AllOf(Not(HasSubstr("\x1b")), Not(HasSubstr("\n#"))));
}

TEST(GateText, FitsACommentAndCountsWhatItLeavesOut) {
  GateReport report{.runs = {{"run", std::string(100'000, '`')}}};
  for (int kind = 0; kind <= static_cast<int>(Found::Speedup); ++kind) {
    const GateFinding finding{
        static_cast<Found>(kind), "subject", "what", {{"long", std::string(5000, 'x')}}};
    report.findings.insert(report.findings.end(), 50, finding);
  }
  const std::string markdown = gate_markdown(report);
  EXPECT_LE(markdown.size(), kLongestMarkdown);
  EXPECT_THAT(markdown,
              AllOf(HasSubstr("gate: FAILED"), HasSubstr("Speedups (50)"), HasSubstr("and 47 more")));
  EXPECT_THAT(gate_text(report, false), HasSubstr("and 30 more"));
  EXPECT_THAT(gate_text(report, true), Not(HasSubstr("more")));
}

class GateCommand : public ::testing::Test {
 protected:
  std::string stored(const std::string& name, const StoredRun& run) const {
    write_file_atomically(folder / name, results_json(run));
    return name;
  }

  testing::CommandResult gate(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), "gate");
    return testing::run_moecheck(arguments, {.directory = folder.path()});
  }

  testing::TemporaryFolder folder;
};

TEST_F(GateCommand, GivesAnExitCodeForEachOutcome) {
  const std::string baseline = stored("base.json", bench_run());
  const std::string slow = stored("slow é.json", bench_run(212));
  EXPECT_EQ(gate({baseline, slow, "--markdown", "new/gate.md"}).exit_code, 1);
  EXPECT_THAT(read_text_file(folder / "new/gate.md"), HasSubstr("+6.0%"));
  EXPECT_EQ(gate({baseline, slow, "--threshold", "7%"}).exit_code, 0);
  EXPECT_EQ(gate({baseline, slow, "--noise", "2"}).exit_code, 0);
  EXPECT_EQ(gate({baseline, stored("check.json", check_run())}).exit_code, 3);
  for (const char* bad :
       {"--threshold=nan", "--threshold=-1", "--noise=3,5", "--known=absent", "--markdown=./base.json"})
    EXPECT_EQ(gate({baseline, slow, bad}).exit_code, 2) << bad;
  EXPECT_EQ(read_text_file(folder / baseline), results_json(bench_run()));
  EXPECT_THAT(gate({"absent", slow, "--markdown", "new/gate.md"}).err, HasSubstr("--accept"));
  EXPECT_THAT(read_text_file(folder / "new/gate.md"),
              AllOf(HasSubstr("NOT PASSED"), HasSubstr("no baseline")));
}

TEST_F(GateCommand, AcceptsARunAndLosesNothing) {
  const std::string fast = stored("fast.json", bench_run());
  const std::string slow = stored("slow.json", bench_run(300));
  EXPECT_EQ(gate({"history/base", fast, "--accept"}).exit_code, 0);
  EXPECT_EQ(gate({"history/base", slow}).exit_code, 1);
  EXPECT_THAT(gate({"history/base", slow, "--accept"}).out,
              AllOf(HasSubstr("+50.0%"), HasSubstr("Gate: accepted")));
  EXPECT_EQ(gate({"history/base", slow}).exit_code, 0);
  EXPECT_TRUE(read_run(folder / "history/base/earlier/1").results == read_run(folder / fast).results);

  StoredRun cut = bench_run();
  cut.complete = false;
  StoredRun broken = bench_run();
  broken.results[1] = failing(16);
  EXPECT_EQ(gate({"history/base", stored("cut.json", cut), "--accept"}).exit_code, 3);
  EXPECT_EQ(gate({"history/base", stored("broken.json", broken), "--accept"}).exit_code, 1);
  EXPECT_EQ(gate({"history/base", stored("check.json", check_run()), "--accept"}).exit_code, 2);
  EXPECT_TRUE(read_run(folder / "history/base").results == read_run(folder / slow).results);
  write_file_atomically(folder / "notes.json", "{}");
  EXPECT_EQ(gate({"notes.json", fast, "--accept"}).exit_code, 2);
  EXPECT_EQ(read_text_file(folder / "notes.json"), "{}");
}

TEST_F(GateCommand, AcceptsLostCasesOnlyWhenToldTo) {
  EXPECT_EQ(gate({"base", stored("whole.json", check_run()), "--accept"}).exit_code, 0);
  const std::string part = stored("part.json", check_run({passing(1)}));
  const testing::CommandResult refused = gate({"base", part, "--accept"});
  EXPECT_EQ(refused.exit_code, 1);
  EXPECT_THAT(refused.out, HasSubstr("--accept-losses"));
  EXPECT_EQ(read_run(folder / "base").results.size(), 2);
  EXPECT_EQ(gate({"base", part, "--accept", "--accept-losses"}).exit_code, 0);
  EXPECT_EQ(read_run(folder / "base").results.size(), 1);
}

TEST_F(GateCommand, JudgesTheRunsOfARealBackend) {
  const std::string flawed = testing::build_dir() / "tests/plugins/flawed.so";
  const auto check = [&](const char* out, const char* tactic) {
    const std::string line = "bf16 experts=1 top_k=1 hidden=32 intermediate=16 data=lattice";
    testing::run_moecheck({"check", "--backend", flawed, "--tactic", tactic, line, "--tokens", "8,9",
                           "--shrink", "0", "--out", out},
                          {.directory = folder.path()});
  };
  check("first", "tile");
  check("second", "tile");
  EXPECT_EQ(gate({"base.json", "first", "--accept"}).exit_code, 1);
  KnownFailure entry = entry_for(read_run(folder / "first").results.at(1));
  entry.reason = "the last tile";
  write_file_atomically(folder / "known.json", R"({"failures": [)" + entry_json(entry) + "]}");
  EXPECT_EQ(gate({"base.json", "first", "--accept", "--known", "known.json"}).exit_code, 0);
  EXPECT_THAT(gate({"base.json", "second", "--known", "known.json"}).out,
              HasSubstr("Gate: passed. Known failures (1)."));
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST(StoredResults, OpenAsPeopleSaveThem) {
  StoredRun run = check_run();
  run.label = R"(é ",] // \)";
  std::string text = "\xEF\xBB\xBF// mine, [\r\n" + results_json(run) + "/* \" */";
  text = replaced(replaced(text, "\n]}", ", // last\r\n] , }"), "\"rows\":16",
                  "\"rows\" : 1.6e1, \"later\": [{}]");
  EXPECT_TRUE(parse_results(text) == run);
}

TEST(StoredResults, AreStrictOnTypesAndValues) {
  const std::string text = results_json(bench_run());
  for (const auto& [from, to, cause] : std::initializer_list<std::array<std::string_view, 3>>{
           {"\"complete\":true", "\"complete\":1", "in 'complete': true or false is needed, not 1"},
           {"\"rows\":16", "\"rows\":true", "in item 2: in 'rows': a number is needed"},
           {"\"rows\":16", "\"rows\":1.5", "a whole number"},
           {"\"rows\":16", "\"rows\":9223372036854775808", "a whole number"},
           {"\"rows\":16", "\"rows\":16,\"rows\":1", "line 5: the key 'rows' is given twice"},
           {"\"median_us\":200", "\"median_us\":-200", "in 'median_us': it cannot be -200"},
           {"[99.8", "[NaN", "in 'samples_us': in item 1: it cannot be nan"},
           {"[99.8", "[1e999", "Number too big"},
           {"[99.8", "[,99.8", "Invalid value"},
           {"tokens=16", "tokens=1", "two results of mine/default"},
           {"tokens=16", "\xff", "UTF-8"},
           {"\n]}", "\n]}{}", "must not be followed"}}) {
    const std::string bad = replaced(text, from, to);
    EXPECT_THAT([&] { parse_results(bad); }, ThrowsMessage<InputError>(HasSubstr(std::string(cause))));
  }
  for (size_t length = 0; length + 1 < text.size(); ++length)
    EXPECT_THROW(parse_results(text.substr(0, length)), InputError);
}

TEST(StoredResults, KeepSixDigitsOfATimeAndSurviveABadReading) {
  StoredRun run = bench_run();
  run.results[0].measurement = timed({37.151999771595, 1327.9039859771729});
  run.results[0].measurement->clock_mhz = NAN;
  run.results[0].outcome.passed()->evidence.bound_width = HUGE_VAL;
  EXPECT_THAT(results_json(run), HasSubstr("[37.152,1327.9]"));
  EXPECT_FALSE(parse_results(results_json(run)).results[0].outcome.evidence().bound_width);
}

TEST(Exports, WriteNoFormulas) {
  for (const auto& [text, cell] :
       std::initializer_list<std::array<std::string, 2>>{{"=1+1", "'=1+1"},
                                                         {"+1", "'+1"},
                                                         {"-1", "'-1"},
                                                         {"@SUM(1)", "'@SUM(1)"},
                                                         {" =1", " '=1"},
                                                         {"a;=1\t=2\n\"=3", "a;'=1\t'=2\n\"\"'=3"},
                                                         {"a=-1, \"b\"", R"(a=-1, ""b"")"}}) {
    StoredRun run = check_run();
    run.results[0].outcome = Skipped{text};
    EXPECT_THAT(results_csv(run), HasSubstr(",\"" + cell + "\","));
  }
}

TEST(Exports, GiveTimesInTheirUnitsAndCountFailures) {
  StoredRun run = bench_run();
  run.results.push_back(failing(3));
  run.results[0].case_line = "a\"\\\nb";
  EXPECT_THAT(benchmark_json(run),
              AllOf(HasSubstr(R"("name":"mine/a\"\\ b_median")"), Not(HasSubstr("tokens=3")),
                    HasSubstr(R"("real_time":200,"cpu_time":200,"time_unit":"us")")));
  EXPECT_THAT(open_metrics(run),
              AllOf(HasSubstr(R"(case="a\"\\\nb"} 0.0001)"), HasSubstr("status=\"fail\"} 1\n"),
                    HasSubstr("status=\"crash\"} 0\n"), ::testing::EndsWith("# EOF\n")));
}

}  // namespace
}  // namespace moecheck
