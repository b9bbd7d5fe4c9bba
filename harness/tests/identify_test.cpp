#include "harness/identify/identify.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>

#include "cases/files/json.h"
#include "harness/identify/choices.h"
#include "harness/identify/rival_search.h"
#include "harness/tests/support/identify_trial.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/named_profiles.h"
#include "reference/ops/ops.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::AssertionResult;
using testing::run_moecheck;

Profile hopper_profile(const CaseLine& line) {
  return named_profile("vllm-triton-sm90", generate(line).problem).value();
}

BlackBox box_of(const Profile& profile, const StageTap& tap = {}) {
  return [=](const Case& test) { return run_layer(test.problem, profile, {.tap = tap}).at("out"); };
}

AssertionResult holds(const std::string& text, std::string_view part) {
  return AssertionResult(text.find(part) != std::string::npos) << text;
}

class DrawnProfiles : public ::testing::TestWithParam<int> {};

TEST_P(DrawnProfiles, AreFoundAndHoldOnFreshData) {
  const IdentifyTrial trial = run_identify_trial(GetParam());
  EXPECT_TRUE(trial.claimed()) << to_json_text(to_params(trial.truth));
  EXPECT_GT(trial.fresh_outputs, 30'000);
  EXPECT_EQ(trial.fresh_differing, 0);
}
INSTANTIATE_TEST_SUITE_P(Identify, DrawnProfiles, ::testing::Values(1, 2, 4, 9, 10, 11, 19));

TEST(Identify, NamesAKnownPipelineAndWhatItCannotDecide) {
  const CaseLine line = parse_case_line("bf16 tokens=3 top_k=3 hidden=128 intermediate=64");
  const Identification found = identify(box_of(hopper_profile(line)), line);
  ASSERT_EQ(found.finding, Finding::Identified);
  EXPECT_EQ(found.profile.gemm2.unit, "sm90");
  EXPECT_EQ(std::ranges::count(found.named, "vllm-triton-sm90"), 1);
  // A 16-bit scheme rounds h whether or not the profile says so.
  const auto roundings = std::ranges::find(found.undecided, "activation roundings", &Undecided::choice);
  ASSERT_NE(roundings, found.undecided.end());
  EXPECT_EQ(roundings->alternatives, std::vector<std::string>{"round=-act"});
}

// Parts of 48 products, which no interval and no usual number of splits gives.
TEST(Identify, FindsAnUnusualNumberOfSplits) {
  const CaseLine line = parse_case_line("bf16 experts=2 hidden=240 intermediate=224");
  Profile profile = hopper_profile(line);
  profile.gemm1.splits = 5;
  profile.gemm2.splits = 5;
  const Identification found = identify(box_of(profile), line);
  ASSERT_EQ(found.finding, Finding::Identified);
  EXPECT_EQ(found.profile.gemm1.splits, 5);
  EXPECT_EQ(found.profile.gemm2.splits, 5);
}

// As under stream-K, the parts are added in 16 bits, and one order of summation does not give every output.
TEST(Identify, KeepsNarrowSplitsInAPartialProfile) {
  const CaseLine line = parse_case_line("bf16 experts=2 hidden=256 intermediate=256");
  Profile profile = hopper_profile(line);
  profile.gemm2.splits = 2;
  profile.gemm2.narrow_splits = true;
  const BlackBox box = [&](const Case& test) {
    Profile other = profile;
    other.gemm2.unit = "sm80";
    Tensor out = box_of(profile)(test).clone();
    const Tensor second = box_of(other)(test);
    for (int64_t i = 0; i < out.size(); i += 3)
      out.mutable_values<uint16_t>()[i] = second.values<uint16_t>()[i];
    return out;
  };
  const Identification found = identify(box, line);
  ASSERT_EQ(found.finding, Finding::NothingFits);
  ASSERT_TRUE(found.shown);
  EXPECT_TRUE(found.shown->is_open(ProfileField::Gemm2));
  EXPECT_TRUE(found.shown->gemm2.narrow_splits);
}

// f(g) is rounded to bf16 and h to FP8, so the two differ in about one h of several million.
TEST(RivalSearch, FindsAnInputThatShowsALastBit) {
  const ProbeLayer layer(parse_case_line("mxfp8"));
  Profile best = first_guess({layer.line()});
  best.round.insert(RoundingPoint::ActFn);
  Profile rival = best;
  rival.act_math = ActivationMath().with(ActivationKind::Silu, "sigmoid");
  const Probe dense = dense_probe(layer, Random(1), 64);
  ASSERT_EQ(layer.predict(dense, best), layer.predict(dense, rival));
  const Probes probes = probes_against_rivals(layer, best, {&rival, 1}, Random(1));
  ASSERT_EQ(probes.size(), 1);
  EXPECT_NE(layer.predict(probes[0], best), layer.predict(probes[0], rival));
}

TEST(RivalSearch, AsksNothingAboutAnEquivalent) {
  const ProbeLayer layer(parse_case_line("bf16 hidden=64 intermediate=64"));
  const Profile best = first_guess({layer.line()});
  Profile rival = best;
  rival.gemm1.unit = rival.gemm2.unit = "f32_mul_add";  // products of two bf16 are exact
  EXPECT_TRUE(probes_against_rivals(layer, best, {&rival, 1}, Random(1)).empty());
}

TEST(Identify, SaysAtWhichGateAnActivationDiffers) {
  const CaseLine line = parse_case_line("bf16 top_k=3 hidden=128 intermediate=64");
  const float usual = round_to(kBf16, gate_factor(line.activation, -5.5));
  const StageTap fast_exp = [&](std::string_view stage, const ExpertRoutes&, std::span<float> rows) {
    if (stage == "act") std::ranges::replace(rows, usual, usual + static_cast<float>(ulp(kBf16, usual)));
  };
  const Identification found = identify(box_of(hopper_profile(line), fast_exp), line);
  EXPECT_EQ(found.finding, Finding::NothingFits);
  EXPECT_EQ(std::ranges::count(found.odd_gates, -5.5F), 1);
  const Profile shown = found.shown.value_or(Profile());
  EXPECT_TRUE(shown.is_open(ProfileField::ActMath));
  EXPECT_EQ(shown.combine, hopper_profile(line).combine);
}

TEST(Identify, ClaimsNothingThatFailsAtFullSize) {
  const CaseLine line = parse_case_line("bf16 experts=2 tokens=2 hidden=64 intermediate=320");
  Profile wide = hopper_profile(line);
  wide.round.erase(RoundingPoint::ActFn);
  const BlackBox box = [&](const Case& test) {
    return box_of(to_params(test.problem).integer("intermediate") > 256 ? wide : hopper_profile(line))(test);
  };
  const Identification found = identify(box, line);
  EXPECT_EQ(found.finding, Finding::NothingFits);
  EXPECT_EQ(found.probed.intermediate, 256);
  EXPECT_EQ(found.tallies.back().name, "full size");
}

TEST(Identify, KeepsTheWidthOfARanksSharedExpert) {
  const CaseLine line = parse_case_line("bf16 intermediate=128 shared=gated shared_intermediate=512 tp=2");
  const CaseLine shape = shape_to_identify(line);
  EXPECT_EQ(generate(shape).problem.find("shared_w2").shape(),
            generate(line).problem.find("shared_w2").shape());
}

TEST(Identify, NoticesABoxThatVaries) {
  const CaseLine line = parse_case_line("bf16 top_k=4 hidden=64 intermediate=64");
  Profile profile = hopper_profile(line);
  const BlackBox box = [&](const Case& test) {
    profile.combine = profile.combine == Combine::BySlot ? Combine::ByExpert : Combine::BySlot;
    return box_of(profile)(test);
  };
  EXPECT_EQ(identify(box, line).finding, Finding::NotDeterministic);
}

TEST(IdentifyCommand, WritesAProfileThatCheckTakes) {
  const testing::TemporaryFolder folder;
  const std::string file = (folder.path() / "profile.json").string();
  std::ofstream(file) << "earlier";
  const std::string line = "bf16 top_k=3 hidden=64 intermediate=64";
  const auto run = run_moecheck(
      {"identify", "--backend", "faulty", "--tactic", "none", line, "--out", folder.path().string()});
  EXPECT_EQ(run.exit_code, 0) << run.out << run.err;
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "earlier" / "1-profile.json"));
  const auto check = run_moecheck(
      {"check", "--backend", "faulty", "--tactic", "none", "--profile", file, "-v", line + " seed=5"});
  EXPECT_EQ(check.exit_code, 0) << check.err;
  EXPECT_TRUE(holds(check.out, "bit-exact"));
}

// The cpu backend sums in another order at other batch sizes, which the properties of `check` also run.
TEST(IdentifyCommand, PinsAProfileForItsOwnBatchOnly) {
  const testing::TemporaryFolder folder;
  const std::string line = "bf16 top_k=3 hidden=64 intermediate=64";
  const auto identify = run_moecheck({"identify", "--backend", "cpu", line, "--out", folder.path().string()});
  if (identify.exit_code == 1 && identify.out.find("nearest") != std::string::npos) {
    GTEST_SKIP() << "Eigen's order of summation on this processor is none that the reference models";
  }
  ASSERT_EQ(identify.exit_code, 0) << identify.out << identify.err;
  const auto check = run_moecheck(
      {"check", "--backend", "cpu", "--profile", (folder / "profile.json").string(), line + " seed=5"});
  EXPECT_EQ(check.exit_code, 0) << check.out;
}

// This backend's routes of weight 0 are +0, and the reference's have either sign.
TEST(IdentifyCommand, FindsAProfileForUnsummedRoutes) {
  const auto run = run_moecheck({"identify", "--backend", "faulty", "--tactic", "none",
                                 "bf16 experts=4 hidden=32 intermediate=32 unsummed=true"});
  EXPECT_EQ(run.exit_code, 0) << run.out << run.err;
}

TEST(IdentifyCommand, FailsAndWritesNoProfileWhenNothingFits) {
  const testing::TemporaryFolder folder;
  const auto run = run_moecheck({"identify", "--backend", "faulty", "--tactic", "gate-up-swapped",
                                 "bf16 hidden=32 intermediate=32", "--out", folder.path().string()});
  EXPECT_EQ(run.exit_code, 1) << run.err;
  EXPECT_TRUE(holds(run.out, "NOTHING FITS"));
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "profile.json"));
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "profile.nearest.json"));
}

TEST(IdentifyCommand, RefusesWhatHasNoLayerToProbe) {
  for (const char* line : {"op=gemm bf16", "bf16 tokens=0"}) {
    const auto run = run_moecheck({"identify", "--backend", "cpu", line});
    EXPECT_EQ(run.exit_code, 2);
    EXPECT_TRUE(holds(run.err, "identify needs"));
  }
}

}  // namespace
}  // namespace moecheck
