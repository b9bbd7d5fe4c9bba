// The real program on files as people save them, on input past its limits, and on broken backends.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <set>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/generate/case_line.h"
#include "harness/backend/available_memory.h"
#include "reports/results_json.h"
#include "testing/errors.h"
#include "testing/paths.h"
#include "testing/process.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;
using Words = std::vector<std::string>;

constexpr const char* kSmall = "bf16 experts=2 hidden=32 intermediate=32 tokens=1";
constexpr std::string_view kConfig =
    R"({"model_type": "qwen3_moe", "hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 2,
        "num_experts_per_tok": 1, "num_hidden_layers": 1, "time_step_limit": [0.0, 1e9]})";

std::string replaced(std::string_view text, std::string_view old, std::string_view replacement) {
  std::string result;
  for (size_t at = 0; (at = text.find(old)) != std::string_view::npos; text.remove_prefix(at + old.size())) {
    result.append(text.substr(0, at)).append(replacement);
  }
  return result.append(text);
}

std::string saved_by_hand(std::string_view json) {
  const std::string commented = replaced(json, ", ", ", /* next */ // line\r\n");
  return "\uFEFF" + replaced(replaced(commented, "]", ",]"), "}", ",\r\n}") + "\r\n";
}

fs::path sample(const char* name) { return testing::source_dir() / "harness/tests/samples" / name; }

class Program : public ::testing::Test {
 protected:
  struct Outcome : testing::CommandResult {
    moecheck::StoredRun run;
  };

  // With too little address space for a large allocation, except under ASan, which reserves terabytes.
  Outcome check(const Words& arguments, const std::string& backend = "cpu") {
    const fs::path out = folder_ / std::to_string(++runs_);
    Words command{testing::build_dir() / "moecheck",
                  "check",
                  "--backend",
                  backend,
                  "--threads=1",
                  "--shrink=0",
                  "--out",
                  out};
    command.insert(command.end(), arguments.begin(), arguments.end());
#ifndef __SANITIZE_ADDRESS__
    command.insert(command.begin(), {"prlimit", "--as=500000000"});
#endif
    Outcome outcome{testing::run_command(command, {.directory = folder_.path()})};
    if (fs::exists(out / "results.json")) outcome.run = parse_results(read_text_file(out / "results.json"));
    return outcome;
  }

  std::vector<Result> passed(const Words& arguments) {
    const Outcome outcome = check(arguments);
    EXPECT_EQ(outcome.exit_code, 0) << outcome.out << outcome.err;
    std::vector<Result> results = outcome.run.results;
    for (Result& result : results) result.answers.clear();  // they hold the names as typed
    return results;
  }

  void expect_refused(const Words& arguments, const std::string& cause) {
    const Outcome outcome = check(arguments);
    EXPECT_EQ(outcome.exit_code, 2) << cause;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }

  testing::CommandResult run(const Words& arguments) const {
    return testing::run_moecheck(arguments, {.directory = folder_.path()});
  }

  std::string save(const std::string& name, std::string_view bytes) const {
    fs::create_directories((folder_ / name).parent_path());
    write_file_atomically(folder_ / name, bytes);
    return folder_ / name;
  }

  std::string save_header(const std::string& header) const {
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
    return save("case.safetensors", std::string(length.data(), length.size()) + header);
  }

  std::string save_case_with(const std::string& options) const {
    return save_header(R"({"z": {"dtype": "BF16", "data_offsets": [0, 0], "shape": [0, 2]},
                           "__metadata__": {"format": "1", "op": "activation", "options": )" +
                       to_json_text(Json(options)) + "}}");
  }

  testing::TemporaryFolder folder_;
  int runs_ = 0;
};

TEST_F(Program, GivesTheCleanFilesResultHoweverItWasSaved) {
  const std::string suite = R"({"format": 1, "cases": [["op=activation", {"tokens": [1, 2]}]]})";
  EXPECT_EQ(passed({"--suite", save("mes cas d'été/suite", saved_by_hand(suite))}),
            passed({"--suite", save("suite.json", suite)}));

  const std::string profile = R"({"format": 1, "name": "mine", "round": ["gemm1", "act", "out"]})";
  EXPECT_EQ(passed({kSmall, "--profile", save("mon profil é.JSON", saved_by_hand(profile))}),
            passed({kSmall, "--profile", save("profile.json", profile)}));

  const std::string config = replaced(replaced(kConfig, "0.0", "NaN"), "1e9", "Infinity");
  EXPECT_EQ(passed({"--tokens=1", "--model", save("modèle à moi/config.json", saved_by_hand(config))}),
            passed({"--tokens=1", "--model", save("config.json", kConfig)}));
}

TEST_F(Program, TakesNamesInAnyCaseWithEitherDash) {
  const Words rest{"--tokens=1", "--set", "experts=8 hidden=128 intermediate=32"};
  const auto named = [&](const char* model, const char* scheme) {
    Words words{"--model", model, "--scheme", scheme, "--require", scheme};
    words.insert(words.end(), rest.begin(), rest.end());
    return passed(words);
  };
  EXPECT_EQ(named("QWEN3_30B_a3b", "FP8-Channel"), named("qwen3-30b-a3b", "fp8_channel"));
  EXPECT_EQ(check({kSmall}, "CPU").run.results, check({kSmall}).run.results);
  EXPECT_THAT(run({"list", "suites", "Smoke"}).out, HasSubstr("\"cases\""));
  EXPECT_THAT(run({"list", "tactics", "cpu"}).out, AllOf(HasSubstr("\ncpu "), Not(HasSubstr("faulty"))));
}

TEST_F(Program, SuggestsWhatWasMeant) {
  const std::vector<std::pair<Words, std::string>> mistakes{
      {{"--model", "deepseek-v33"}, "'deepseek-v3'"},
      {{"--model", "Qwen/Qwen3-30B-A3B"}, "the preset 'qwen3-30b-a3b'"},
      {{"--modle", "deepseek-v3"}, "'--model'"},
      {{"--token=3"}, "'--tokens'"},
      {{"--scheme", "nvpf4"}, "'nvfp4'"},
      {{"--require", "fp8blok"}, "'fp8_block'"},
      {{"--suite", "nighty"}, "'nightly'"},
      {{"--set", "lod=zipf"}, "'load'"},
      {{"--backend", "fualty"}, "'faulty'"},
      {{kSmall, "--tactic", "defualt"}, "'default'"},
      {{save_case_with(R"({"latice": true})")}, "'lattice'"},
      {{"--profile", "exatc"}, "'exact'"},
      {{"--profile", save("key.json", R"({"gemm1": {"intervall": 1}})")}, "'gemm1.interval'"},
      {{"--profile", save("value.json", R"({"round": ["gem1"]})")}, "'gemm1'"},
      {{"--suite", save("suite.json", R"({"format": 1, "groups": [{"casse": []}]})")}, "'cases'"}};
  for (const auto& [arguments, meant] : mistakes) expect_refused(arguments, "did you mean " + meant);
  EXPECT_THAT(run({"chek"}).err, HasSubstr("did you mean 'check'"));
  const std::string stored = sample("results-1-check.json");
  EXPECT_THAT(run({"gate", stored, stored, "--known", save("known.json", R"({"failure": []})")}).err,
              HasSubstr("did you mean 'failures'"));
}

TEST_F(Program, TellsANewUserWhatToType) {
  const testing::CommandResult bare = testing::run_moecheck({});
  EXPECT_EQ(bare.exit_code, 2);
  EXPECT_THAT(bare.err, HasSubstr("Judge backends"));
  EXPECT_THAT(check({kSmall}, save("kernel.cu", "")).err, HasSubstr("compile it with -shared"));
}

TEST_F(Program, NamesADownloadThatWentWrong) {
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
  expect_refused({save("pointer.safetensors", pointer)}, "Git LFS pointer");
  expect_refused({"--model", save("config.json", kConfig.substr(0, 50))}, "cut off");
  expect_refused({"--model", save("config.json", "\n<!DOCTYPE html>")}, "web page");
  expect_refused({save_header(R"({"a": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}})")}, "cut off");
  fs::create_directory(folder_ / "empty");
  expect_refused({kSmall, "empty"}, "holds no .safetensors file");

  save("model/config.json", kConfig);
  const auto index = [&](const char* shard) {
    save("model/model.safetensors.index.json",
         saved_by_hand(fmt::format(R"({{"weight_map": {{"model.layers.0.mlp.gate.weight": "{0}",
             "model.layers.0.mlp.experts.0.gate_proj.weight": "{0}"}}}})",
                                   shard)));
  };
  index("one.safetensors");
  expect_refused({"model"}, "the shard one.safetensors is missing");
  index("../case.safetensors");
  expect_refused({"model"}, "leads outside the checkpoint");
}

TEST_F(Program, RefusesWhatIsPastALimitBeforeAllocatingIt) {
  expect_refused({"bf16 tokens=16777216 hidden=1024"}, "at most 2^32");
  expect_refused({"bf16 experts=65536 hidden=65536 intermediate=65536"}, "the limit is 256");
  expect_refused({"--tokens=99999999999999999", "--tp=9223372036854775807"},
                 "tokens must be from 0 to 16777216");
  expect_refused({"--suite", save("deep.json", std::string(65, '['))}, "deeper than the limit, 64");
  expect_refused({"--profile", save("key.json", "{\"" + std::string(129, 'k') + "\": {}}")},
                 "the limit, 128");
  expect_refused({"bf16 " + std::string(4096, 'k') + "=1"}, "4096");
  const std::string axes = replaced(std::string(64, 'K'), "K", R"(["bf16", "fp16"],)");  // 2^64 wraps to 0
  expect_refused({"--suite", save("wide.json", R"({"format": 1, "cases": [[)" + axes + "]]}")},
                 "the limit, 100000");
  expect_refused(
      {"--seed=9223372036854775807", "--suite", save("seed.json", R"({"format": 1, "cases": ["seed=1"]})")},
      "the sum passes 2^63");

  const std::string sparse = save("sparse.json", "{}");
  fs::resize_file(sparse, uintmax_t{1} << 33);
  expect_refused({"--suite", sparse}, "the limit for text, 100000000 bytes");
  EXPECT_THAT(run({"gate", sparse, sparse}).err, HasSubstr("the limit for text, 500000000 bytes"));
  expect_refused({"--suite", "/dev/zero"}, "the limit for text");
  expect_refused({save("case.safetensors", std::string(8, '\x7F'))}, "the limit is 100000000");
  const auto tensor = [&](const std::string& shape) {
    return save_header(R"({"__metadata__": {"format": "1", "op": "activation"},
                           "z": {"dtype": "BF16", "data_offsets": [0, 0], "shape": [)" +
                       shape + "]}}");
  };
  expect_refused({tensor("4294967296, 4294967296")}, "is too large");
  expect_refused({tensor(replaced(std::string(32, '1'), "1", "1,") + "0")}, "the limit, 32");
  expect_refused({tensor("1125899906842624, 0")}, "whose rows are empty");
  expect_refused({save_case_with(R"({"row_padding": 1048577})")},
                 "row_padding must be between 0 and 1048576");
}

TEST(Limits, OfACaseLineAreThoseOfTheManual) {
  for (const auto& [keys, limit] : std::initializer_list<std::array<std::string, 2>>{
           {"experts=65537", "to 65536,"},
           {"experts=512 top_k=257", "to 256,"},
           {"experts=512 ranks=257", "to 256 "},
           {"intermediate=1048577", "to 1048576,"},
           {"shared=separate shared_intermediate=1048577", "to 1048576,"},
           {"row_padding=1048577", "to 1048576,"},
           {"experts=2 hidden=65536 intermediate=65537", "at most 2^32"}}) {
    EXPECT_REFUSED(parse_case_line("bf16 " + keys), limit);
  }
}

TEST(Limits, OfStoredResultsApplyBeforeAnyValueIsRead) {
  constexpr size_t kMostValues = 20'000'000;
  EXPECT_THAT([] { parse_results(std::string(kMostValues, ',')); },
              ::testing::ThrowsMessage<InputError>(HasSubstr("more than 20000000 values")));
}

TEST_F(Program, LimitsTheNumbersOfAConfigAndOfOptions) {
  for (const auto& [key, limit] :
       std::initializer_list<std::array<std::string, 2>>{{"hidden_size", "1 and 1048576"},
                                                         {"moe_intermediate_size", "1 and 1048576"},
                                                         {"num_experts", "1 and 65536"},
                                                         {"num_hidden_layers", "1 and 65536"}}) {
    const std::string config = replaced(kConfig, key + "\":", key + R"(": 2000000, "was":)");
    expect_refused({"--model", save("config.json", config)},
                   fmt::format("'{}' must be between {}", key, limit));
  }
  const std::string shared = R"("deepseek_v3", "n_shared_experts": 576460752303423488,
                                 "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1)";
  expect_refused({"--model", save("config.json", replaced(kConfig, "\"qwen3_moe\"", shared))},
                 "'n_shared_experts' must be between 0 and 32768");
  EXPECT_THAT(run({"check", "--threads=1025", "none"}).err, HasSubstr("1024"));
  EXPECT_THAT(run({"bench", "--samples=100001", "none"}).err, HasSubstr("100000"));
  expect_refused({kSmall, "--shard=0/10001"}, "from 1 to 10000");
}

TEST_F(Program, LimitsTheInputOfACheckpoint) {
  SKIP_WITHOUT_VECTORS();
  expect_refused({testing::vectors_dir() / "checkpoints/gpt_oss", "--tokens=2147483648"},
                 "tokens must be between 0 and");
}

TEST_F(Program, SkipsACaseThatMemoryCannotHoldAndGoesOn) {
  constexpr int64_t kNeeded = 150'000'000'000;
  if (fits_in_memory(kNeeded)) GTEST_SKIP() << "this machine can hold a case at the limits";
  const Outcome outcome = check({"bf16 experts=256 top_k=256 tokens=16777216 hidden=256", kSmall});
  EXPECT_EQ(outcome.exit_code, 3) << outcome.err;
  ASSERT_EQ(outcome.run.results.size(), 2);
  EXPECT_EQ(outcome.run.results[0].status(), Status::Skipped);
  EXPECT_THAT(outcome.run.results[0].message(), HasSubstr("GB of memory"));
  EXPECT_EQ(outcome.run.results[1].status(), Status::Pass);
  const auto fuzzed = run({"fuzz", "--backend=cpu", "--cases=1", "--scheme=bf16", "--set",
                           "op=moe_layer experts=256 top_k=256 tokens=16777216 hidden=256"});
  EXPECT_EQ(fuzzed.exit_code, 3) << fuzzed.err;
  EXPECT_THAT(fuzzed.out, HasSubstr("GB of memory"));
}

constexpr std::string_view kHostile = "=evil\"&evil<evil>";

// Puts kHostile before each free text. `version` follows it, except where the gate pairs results by it.
void spoil(Json& json, const std::string& key, const std::string& version) {
  const std::set<std::string> fixed{"kind", "status", "verdict", "cells", "number_type"};
  const std::set<std::string> identity{"case", "backend", "tactic", "device",
                                       "name", "arch",    "pci_id", "timer"};
  if (json.is_structured()) {
    for (const auto& part : json.items()) spoil(part.value(), json.is_object() ? part.key() : key, version);
  } else if (auto* text = json.get_ptr<std::string*>(); text != nullptr && !fixed.contains(key)) {
    *text = fmt::format("{}{}{}", kHostile, *text, identity.contains(key) ? "" : version);
  }
}

// Its texts hold no backticks.
std::string outside_code_spans(const std::string& markdown) {
  std::string prose;
  bool inside = false;
  for (const char letter : markdown) {
    inside = inside != (letter == '`');
    if (!inside) prose += letter;
  }
  return prose;
}

TEST_F(Program, KeepsTextFromEveryKeyOfARunAsText) {
  for (const std::string version : {"old", "new"}) {
    Json json = read_json_file(sample("results-1-every-key.json"));
    spoil(json, "", version);
    save(version + "/results.json", to_json_text(json));
  }
  run({"merge", "new", "--out", "merged"});
  run({"report", "old", "new", "--out", "page"});
  run({"gate", "old", "new", "--markdown", "gate.md"});
  const auto written = [&](const char* name) {
    std::string text = read_text_file(folder_ / name);
    EXPECT_THAT(text, HasSubstr("evil")) << name;
    return text;
  };
  for (const char* name :
       {"merged/junit.xml", "merged/roofline.svg", "merged/report.html", "page/report.html"}) {
    const std::string markup = written(name);
    for (const char* live : {"<evil", "&evil", "evil\"&"})
      EXPECT_EQ(markup.find(live), std::string::npos) << name << " holds " << live;
  }
  const std::string csv = written("page/results.csv");
  EXPECT_THAT(replaced(csv, "\"'" + replaced(kHostile, "\"", "\"\""), ""), Not(HasSubstr("evil")));
  EXPECT_THAT(outside_code_spans(written("gate.md")), Not(HasSubstr("evil")));
}

std::string plugin(const std::string& name) {
  return testing::build_dir() / "tests" / "plugins" / (name + ".so");
}

TEST_F(Program, GivesOneResultForEachWayThatABackendBreaks) {
  const Outcome outcome = check(
      {kSmall, "--tactic=crash,exit,flood,out_of_memory,garbage,bad_json,close_socket"}, plugin("host"));
  EXPECT_EQ(outcome.exit_code, 1) << outcome.err;
  EXPECT_TRUE(outcome.run.complete);
  EXPECT_THAT(outcome.run.results, ::testing::SizeIs(7));
  EXPECT_THAT(outcome.run.results, ::testing::Each(::testing::Property(&Result::status, Status::Crash)));
  EXPECT_LT(outcome.out.size() + outcome.err.size(), 100'000);
}

TEST_F(Program, RunsTheOtherBackendsBesideOneOfAnotherAbi) {
  const Outcome outcome = check({kSmall, "--backend", plugin("wrong_abi")});
  EXPECT_EQ(outcome.exit_code, 3);
  ASSERT_EQ(outcome.run.backends.size(), 2);
  EXPECT_THAT(outcome.run.backends[1].problem, HasSubstr("built for ABI version 99"));
  EXPECT_EQ(std::ranges::count(outcome.run.results, Status::Pass, &Result::status), 1);
}

}  // namespace
}  // namespace moecheck
