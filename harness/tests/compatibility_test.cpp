// What users have stored or built keeps working. Never edit samples/ or plugins/abi_1/: add newer ones.
#include <gmock/gmock.h>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/recorded_case.h"
#include "cases/suite.h"
#include "reference/layer/profile.h"
#include "reports/results_json.h"
#include "reports/stored_outcome.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

fs::path sample(const char* name) { return testing::source_dir() / "harness/tests/samples" / name; }

// Later versions may add keys.
void expect_kept(const Json& stored, const Json& now, const std::string& where) {
  if (const auto* members = as<Json::object_t>(stored)) {
    for (const auto& [key, value] : *members)
      expect_kept(value, member(now, key), std::string(where).append("/" + key));
  } else if (const auto* items = as<Json::array_t>(stored)) {
    ASSERT_EQ(now.size(), items->size()) << where;
    for (size_t i = 0; i < items->size(); ++i) expect_kept((*items)[i], now.at(i), where);
  } else {
    EXPECT_EQ(now, stored) << where;
  }
}

class Compatibility : public ::testing::Test {
 protected:
  std::vector<Result> results_of(Words arguments, int exit_code = 0) const {
    arguments.insert(arguments.end(), {"--threads=1", "--out", folder_ / "run"});
    const testing::CommandResult outcome = testing::run_moecheck(arguments);
    EXPECT_EQ(outcome.exit_code, exit_code) << outcome.out << outcome.err;
    return parse_results(read_text_file(folder_ / "run/results.json")).results;
  }

  std::string compile(const char* name, Words options) const {
    const fs::path source = testing::source_dir() / "harness/tests/plugins/abi_1" / name;
    options.insert(options.begin(), {"cc", "-ffp-contract=off", source, "-o", folder_ / "built"});
    const testing::CommandResult compiler = testing::run_command(options);
    EXPECT_EQ(compiler.exit_code, 0) << compiler.err;
    return folder_ / "built";
  }

  testing::TemporaryFolder folder_;
};

TEST_F(Compatibility, StoredResultsLoseNothingAndServeAsABaseline) {
  for (const char* name : {"results-1-check.json", "results-1-bench.json", "results-1-every-key.json",
                           "results-1-failures.json"}) {
    const std::string stored = read_text_file(sample(name));
    expect_kept(parse_json(stored, name), parse_json(results_json(parse_results(stored)), name), name);
  }
  const fs::path baseline = sample("results-1-bench.json");
  const testing::CommandResult gate = testing::run_moecheck({"gate", baseline, baseline});
  EXPECT_EQ(gate.exit_code, 0) << gate.out << gate.err;
}

TEST_F(Compatibility, StoredKnownFailuresExcuseTheSameResults) {
  const fs::path run = sample("results-1-check.json");
  const auto gate = [&](const fs::path& known) {
    return testing::run_moecheck({"gate", run, run, "--known", known}).exit_code;
  };
  EXPECT_EQ(gate(sample("known-1.json")), 0);
  write_file_atomically(folder_ / "none.json", "{}");
  EXPECT_EQ(gate(folder_ / "none.json"), 1);
}

TEST_F(Compatibility, StoredFailuresAreKnownAgainByTheirValues) {
  const fs::path stored = sample("results-1-failures.json");
  const auto check = [&](const std::string& gain) {
    testing::run_moecheck(
        {"check", "--backend", testing::build_dir() / "tests/plugins/flawed.so", "--shrink=0", "--out",
         folder_ / gain,
         "--tactic=none,gain,tile,one_expert,every_fourth_column,unwritten_row,batch_bits,always_errs",
         "--tactic=graph_keeps_ids,graph_teardown,graph_keeps_freed_memory",
         "bf16 experts=4 hidden=32 intermediate=16 tokens=18"},
        {.environment = {"FLAWED_DEVICE=1", "FLAWED_GAIN=" + gain}});
    return folder_ / gain;
  };
  const auto gate = [&](const fs::path& run, const Words& options) {
    Words arguments{"gate", stored, run};
    arguments.insert(arguments.end(), options.begin(), options.end());
    return testing::run_moecheck(arguments).out;
  };
  const Words known{"--known", sample("known-1-printed.json")};
  const fs::path same = check("1.5");
  EXPECT_THAT(gate(same, {}), ::testing::HasSubstr("Gate: passed. Failing as in the baseline (9)."));
  EXPECT_THAT(gate(same, known), ::testing::HasSubstr("Gate: passed. Known failures (9)."));
  const fs::path worse = check("10");
  for (const Words& options : {Words{}, known})
    EXPECT_THAT(gate(worse, options), ::testing::HasSubstr("Gate: FAILED. New failures (1)."));
}

TEST_F(Compatibility, AStoredFailureStillReplays) {
  const fs::path file = sample("case-1.safetensors");
  const Result stored = results_of({"check", "--backend=recorded", file}, 1).at(0);
  EXPECT_THAT(to_stored(stored.outcome).diagnosis.pattern, ::testing::HasSubstr("a uniform gain of 1.5"));
  EXPECT_EQ(results_of({"check", "--backend=cpu", file}).at(0).status(), Status::Pass);
}

TEST_F(Compatibility, AStoredCaseKeepsItsOptions) {
  const Case stored = read_case_file(sample("case-1-options.safetensors"));
  EXPECT_TRUE(stored.lattice);
  EXPECT_EQ(stored.row_padding, 8);
  EXPECT_EQ(stored.sampled_rows, 1);
}

TEST_F(Compatibility, AStoredProfileKeepsItsMeaning) {
  const Profile profile = profile_from_params(read_params_file(sample("profile-1.json")));
  const Json meaning = parse_json(R"({
    "gemm1.unit": "sm90_wgmma_fp8", "gemm1.interval": 128, "gemm1.scaling": "block", "gemm1.splits": null,
    "gemm2.unit": "sm90_wgmma_fp8", "gemm2.splits": 2, "gemm2.narrow_splits": true,
    "x_quant": "vllm_group", "act_quant": "vllm_group", "act_math": "divide", "route_quant": "mxfp8:rceil",
    "round": "gemm1,act_fn,act,weighted,out", "epilogue": "w", "combine": "f32", "bias_dtype": "bf16",
    "shared_gate": "exact"})",
                                  "meaning");
  EXPECT_TRUE(profile.open.empty());
  expect_kept(meaning, json_of(to_params(profile)), "profile");
}

TEST_F(Compatibility, AStoredSuiteKeepsItsCases) {
  const Suite suite = load_suite(sample("suite-1.json").native());
  EXPECT_TRUE(suite.ladder);
  EXPECT_EQ(suite.groups.back().name, "layers");
  std::vector<CaseLine> lines{parse_case_line("op=activation tokens=2")};
  for (const char* keys : {"bf16 tokens=1", "bf16 tokens=3", "fp8_block tokens=1", "fp8_block tokens=3"})
    lines.push_back(parse_case_line(std::string("experts=2 hidden=128 ") + keys));
  EXPECT_EQ(suite.cases(), lines);
}

TEST_F(Compatibility, APluginOfAbi1IsCheckedAndTimed) {
  const std::string plugin = compile("plugin.c", {"-shared", "-fPIC", "-lm"});
  const char* line = "bf16 activation=relu2 experts=4 hidden=32 intermediate=16 tokens=3";
  const std::vector<Result> results = results_of({"check", "--backend", plugin, line, "int8"}, 3);
  ASSERT_EQ(results.size(), 4);
  EXPECT_EQ(results[1].outcome.verdict(), Verdict::BitExact);
  EXPECT_EQ(results[1].tactic, "second");
  EXPECT_EQ(results[1].device, "old chip");
  EXPECT_EQ(results[2].message(), "only bf16 with relu2");
  const Result timed = results_of({"bench", "--backend", plugin, "--samples=5", line}).at(0);
  EXPECT_EQ(timed.measurement.value().samples_us.size(), 5);
}

TEST_F(Compatibility, NoMemberOfAbi1HasMoved) {
  const std::string frozen = testing::run_command({compile("layout.c", {})}).out;
  EXPECT_THAT(frozen, ::testing::HasSubstr("reload at "));
  const std::string today = compile("layout.c", {"-DTODAY", "-I", testing::source_dir() / "backends/abi"});
  EXPECT_EQ(testing::run_command({today}).out, frozen);
}

}  // namespace
}  // namespace moecheck
