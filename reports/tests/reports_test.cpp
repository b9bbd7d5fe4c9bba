#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "reports/case_names.h"
#include "reports/console.h"
#include "reports/dashboard/dashboard.h"
#include "reports/junit.h"
#include "reports/results_json.h"
#include "reports/roofline.h"
#include "reports/text.h"
#include "testing/process.h"

namespace moecheck {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

std::string report_html(const StoredRun& run) { return make_dashboard({run}, {}).html; }

Device sample_device() {
  return {.name = "GPU",
          .arch = "sm_90",
          .accelerator = true,
          .bandwidth = Ceiling{2e12, "a read"},
          .peaks = {{"bf16", {1e15, "a GEMM"}}}};
}

Result timed_result(double median_us) {
  return {.case_line = "bf16 tokens=1",
          .backend = "mine",
          .tactic = "default",
          .device = "GPU",
          .op = "moe_layer",
          .scheme = "bf16",
          .outcome = Passed(Verdict::BitExact, {1}),
          .checks = {"output-guards"},
          .measurement = Measurement{
              median_us, 10, 2e7, 2e7, 0, "bf16", {median_us}, "device events", true, true, 1980}};
}

StoredRun sample_run(const std::string& text = "plain") {
  Result failure{.case_line = text,
                 .backend = text,
                 .tactic = text,
                 .device = "GPU",
                 .outcome = Failure{.verdict = Verdict::Bounded,
                                    .stage = text,
                                    .error_map = ErrorMap{2, 2, {"09", "00"}},
                                    .replay = {text},
                                    .stored_words = FailureWords{text, text}}};
  Result timed = timed_result(40);
  timed.case_line = timed.scheme = text;
  return {.version = "1",
          .command = text,
          .host = text,
          .complete = true,
          .backends = {{"mine", text, "GPU"}, {"absent", "", "", text}},
          .devices = {sample_device()},
          .results = {timed, failure, {.backend = "mine", .outcome = Unsupported{text}}}};
}

TEST(ResultsJson, ReadsBackWhatItWrote) {
  moecheck::StoredRun run = sample_run("a \"quoted\"\nline, µ");
  run.results[0].measurement->floor_us.reset();
  run.results[1].outcome = run.results[1].outcome.with_evidence({2, 4, 0.1});
  run.request = {"moecheck", "check"};
  EXPECT_TRUE(parse_results(results_json(run)) == run);
}

TEST(ResultsJson, HasThePromisedKeysEvenWhenTheyAreEmpty) {
  const std::string json = results_json({.results = {Result{}}});
  for (const std::string key :
       {"format", "run", "host", "devices", "seed", "results", "case", "backend", "tactic", "device",
        "status", "verdict", "profile", "output_hash", "rows_checked", "checks"}) {
    EXPECT_THAT(json, HasSubstr("\"" + key + "\":"));
  }
}

TEST(ResultsJson, NamesWhatIsWrong) {
  const auto refuses = [](const std::string& text, const char* cause) {
    EXPECT_THAT([&] { parse_results(text); }, ThrowsMessage<InputError>(HasSubstr(cause)));
  };
  std::string json = results_json(sample_run());
  refuses(json.substr(0, json.size() / 2), "cut off");
  refuses(R"({"format": 2})", "format 2");
  refuses(std::string(1000, '['), "nested");
  refuses(json.replace(json.find("\"fail\""), 6, "\"fine\""), "in 'status': unknown value 'fine'");
}

TEST(Roofline, TakesTheSlowerOfTheTwoLimits) {
  EXPECT_DOUBLE_EQ(floor_us(sample_device(), {.flops = 1e9, .bytes = 2e7, .number_type = "bf16"}).value(),
                   10);
  EXPECT_DOUBLE_EQ(floor_us(sample_device(), {.flops = 3e10, .bytes = 2e7, .number_type = "bf16"}).value(),
                   30);
  EXPECT_FALSE(floor_us(sample_device(), {.flops = 1, .bytes = 1, .number_type = "fp8"}));
  EXPECT_EQ(multiplying_type(sample_device(), {"fp4", "fp8", "bf16"}), "bf16");
}

TEST(Roofline, PlotsOnlyWithCeilings) {
  EXPECT_THAT(roofline_svg(sample_run(), sample_device()),
              AllOf(HasSubstr("25% of roofline"), HasSubstr("bf16 1000 TFLOP/s")));
  EXPECT_EQ(roofline_svg(sample_run(), {.name = "GPU"}), "");
}

TEST(Roofline, TellsModelsApart) {
  moecheck::StoredRun run{.devices = {sample_device()}, .results = {timed_result(10), timed_result(40)}};
  run.results[0].case_line = "qwen3-30b-a3b bf16 tp=2 tokens=16 sample=4 data=dense seed=0 v=1";
  run.results[1].case_line = "bf16 experts=8 top_k=2 hidden=64 intermediate=128 tokens=1";
  for (Result& result : run.results) result.scheme = "bf16";
  const CasePlace place = place_of_case(run.results[0]);
  EXPECT_EQ(place.layer, "qwen3-30b-a3b bf16 tp=2");
  EXPECT_EQ(place.tokens, 16);
  EXPECT_THAT(
      roofline_svg(run, sample_device()),
      AllOf(HasSubstr(">qwen3-30b-a3b</text>"), HasSubstr(">experts=8 hidden=64 intermediate=128</text>")));
}

TEST(Summary, GivesTheGeometricMeanOfTheFloor) {
  const moecheck::StoredRun run{
      .complete = true, .devices = {sample_device()}, .results = {timed_result(10), timed_result(40)}};
  EXPECT_THAT(summary_text(run),
              AllOf(HasSubstr("50.0% of roofline (geometric mean of 2 points)"), Not(HasSubstr("No GPU"))));
}

TEST(Summary, NeverLetsAnEmptyOrCutRunLookGreen) {
  moecheck::StoredRun run = sample_run();
  run.results.erase(run.results.begin(), run.results.begin() + 2);
  EXPECT_THAT(summary_text(run), AllOf(HasSubstr("Nothing was checked"), HasSubstr("No GPU was checked"),
                                       HasSubstr("absent did not run")));
  EXPECT_THAT(junit_xml(run), HasSubstr("<error"));
  run.results = {timed_result(10)};
  EXPECT_THAT(junit_xml(run), Not(HasSubstr("<error")));
  EXPECT_THAT(report_html(run), HasSubstr("<h1 class=\"good\">"));
  run.complete = false;
  EXPECT_THAT(junit_xml(run), HasSubstr("cut short"));
  EXPECT_THAT(report_html(run), HasSubstr("<h1 class=\"bad\">"));
}

TEST(Text, StaysTextInEveryReport) {
  const moecheck::StoredRun run = sample_run("<script>\"&]]>\x1b[2J\xff\npass  forged");
  for (const std::string& report : {report_html(run), junit_xml(run)}) {
    EXPECT_THAT(report, AllOf(Not(HasSubstr("<script>")), Not(HasSubstr("]]>")), Not(HasSubstr("\x1b")),
                              Not(HasSubstr("\xff")), HasSubstr("&#60;script&#62;")));
  }
  EXPECT_THAT(result_text(run.results[1]), AllOf(Not(HasSubstr("\x1b")), Not(HasSubstr("\npass"))));
  EXPECT_EQ(parse_results(results_json(run)).results.size(), 3U);
  EXPECT_EQ(plain_text("µs 模型 \xc2\x9b\xed\xa0\x80"), "µs 模型 ?????");
}

TEST(Text, SurvivesTheShell) {
  const std::string awkward = "it's $(a) `b` \"c\"; * \\ \n é";
  EXPECT_EQ(testing::run_command({"sh", "-c", shell_command({"printf", "%s|", awkward, ""})}).out,
            awkward + "||");
}

TEST(Text, GroupsDigits) {
  EXPECT_EQ(with_commas(264192), "264,192");
  EXPECT_EQ(with_commas(-100), "-100");
  EXPECT_EQ(percent_figure(0.624) + " " + percent_figure(0.00031), "62 0.03");
  EXPECT_EQ(counted(1, "case"), "1 case");
}

}  // namespace
}  // namespace moecheck
