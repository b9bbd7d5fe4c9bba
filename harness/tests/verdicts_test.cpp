#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "cases/generate/case_line.h"
#include "cases/generate/random.h"
#include "cases/recorded_case.h"
#include "harness/diagnose/wrong_elements.h"
#include "harness/judge/ops.h"
#include "harness/tests/support/drawn_profile.h"
#include "harness/verdicts/bit_exact.h"
#include "harness/verdicts/bound/bounded.h"
#include "harness/verdicts/bound/quantizer_interval.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/float_rows.h"
#include "harness/verdicts/legal/quantizer.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/quantize/quantizer.h"
#include "reports/place_text.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Case make_case(const std::string& line) { return generate(parse_case_line(line)); }
Case small_layer(const std::string& keys) {
  return make_case("experts=4 top_k=2 hidden=128 intermediate=128 tokens=6 " + keys);
}

// "key=value key=value"
Profile declare(const std::string& words) {
  Params params;
  for (const std::string& word : split_list(words, ' ')) {
    params.set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  return profile_from_params(params);
}

Tensor changed(const Tensor& tensor, const std::function<void(std::vector<float>&)>& change) {
  std::vector<float> values = to_floats(tensor);
  change(values);
  return encode_all(float_format(tensor.dtype()), tensor.shape(), values);
}

Tensor scaled(const Tensor& tensor, float factor) {
  return changed(tensor, [&](std::vector<float>& values) {
    for (float& value : values) value *= factor;
  });
}

Tensor with_bit_flipped(const Tensor& tensor, int64_t element) {
  Tensor copy = tensor.clone();
  copy.mutable_bytes()[element * byte_width(tensor.dtype())] ^= std::byte{1};
  return copy;
}

Comparison comparison_of(const std::vector<float>& expected, const std::vector<float>& actual) {
  const Shape shape{2, std::ssize(expected) / 2};
  return {"out", &kBf16, f32_tensor(shape, expected), f32_tensor(shape, actual)};
}

TEST(Comparator, AnyNanMatchesAnyNanAndNothingElse) {
  EXPECT_FALSE(compare_bits(comparison_of({kNan, 1}, {-kNan, 1})));
  EXPECT_TRUE(compare_bits(comparison_of({kNan, 1}, {0, 1})));
  EXPECT_TRUE(compare_bits(comparison_of({1, 1}, {kNan, 1})));
  EXPECT_TRUE(compare_bits(comparison_of({kUnbounded, 1}, {kNan, 1})));
}

TEST(Comparator, SignsCount) {
  EXPECT_TRUE(compare_bits(comparison_of({0, 1}, {-0.0F, 1})));
  EXPECT_TRUE(compare_bits(comparison_of({-2, -1}, {-2, 1})));
}

TEST(Comparator, NamesTheFirstWrongElementByItsToken) {
  Comparison comparison = comparison_of({1, 2, 3, 12}, {1, 2, 3, 0});
  comparison.rows = {4, 9};
  const Case gemm = generate(parse_case_line("op=gemm tokens=10"));
  const WrongElements wrong(gemm.problem, {}, compare_bits(comparison).value());
  EXPECT_EQ(wrong.count(), 1);
  EXPECT_EQ(example_text(first_wrong_element(wrong, nullptr)),
            "at [9,1] expected 0x4140 (12), got 0x0000 (0)");
  comparison.counted = {1, 0};
  EXPECT_FALSE(compare_bits(comparison));
}

TEST(Comparator, SeesSwappedNibbles) {
  const auto packed = [](uint8_t byte) {
    return decoded(kE2m1, Tensor::from_values<uint8_t>(DType::U8, {1, 1}, {byte}));
  };
  EXPECT_EQ(count_wrong(compare_bits({"q", &kE2m1, packed(0x12), packed(0x21)}).value()), 2);
}

const std::set<std::string> kAllStages{"x_q",   "x_q_scale",   "gemm1", "act",
                                       "act_q", "act_q_scale", "gemm2", "weighted"};

TEST(BitExact, NamesTheFirstWrongStage) {
  const Profile exact;
  for (const char* scheme : {"scheme=fp8_block", "scheme=fp8_tensor", "scheme=nvfp4"}) {
    const Case test_case = small_layer(scheme);
    TensorMap outputs = run_layer(test_case.problem, exact, {.stages = kAllStages});
    EXPECT_EQ(judge_bit_exact({test_case, outputs, exact}).status(), Status::Pass);
    EXPECT_EQ(judge_bit_exact({test_case, outputs, exact, {}, {{1, 4}}}).status(), Status::Pass);
    for (const char* stage :
         {"out", "weighted", "gemm2", "act_q", "act_q_scale", "act", "gemm1", "x_q", "x_q_scale"}) {
      outputs[stage] = with_bit_flipped(outputs[stage], 0);
      const Judgement judgement = judge_bit_exact({test_case, outputs, exact});
      ASSERT_EQ(judgement.status(), Status::Fail) << scheme << stage;
      EXPECT_EQ(judgement.mismatch->stage, stage);
      EXPECT_EQ(count_wrong(*judgement.mismatch), 1);
    }
  }
}

TEST(BitExact, ComparesOnlyTheGivenTokensUnderTheGivenRouting) {
  const Case test_case = small_layer("scheme=bf16");
  const Profile exact;
  const Routing routing{test_case.problem.find("topk_ids"),
                        scaled(test_case.problem.find("topk_weights"), 3)};
  const TensorMap outputs{
      {"out", with_bit_flipped(run_layer(test_case.problem, exact, {routing}).at("out"), 128)}};
  EXPECT_EQ(judge_bit_exact({test_case, outputs, exact, routing, {{0, 2}}}).status(), Status::Pass);
  EXPECT_EQ(judge_bit_exact({test_case, outputs, exact, {}, {{0, 2}}}).status(), Status::Fail);
  const Mismatch mismatch = judge_bit_exact({test_case, outputs, exact, routing, {{1, 2}}}).mismatch.value();
  EXPECT_EQ(first_wrong_element({test_case.problem, outputs, mismatch}, nullptr).index, (Shape{1, 0}));
}

TEST(BitExact, LeavesOutStageRowsWithoutARoute) {
  const Case test_case = small_layer("scheme=bf16 ep=2");
  const Profile exact;
  TensorMap outputs = run_layer(test_case.problem, exact, {.stages = {"gemm2"}});
  outputs["gemm2"] = changed(outputs["gemm2"], [](std::vector<float>& values) {
    ASSERT_THAT(values, Contains(0));
    std::ranges::replace(values, 0.0F, kNan);
  });
  EXPECT_EQ(judge_bit_exact({test_case, outputs, exact}).status(), Status::Pass);
}

TEST(Verdicts, ZerosProveNothingUnlessThereAreNoRoutes) {
  const Profile exact;
  const Profile open = open_profile();
  Case test_case = small_layer("scheme=bf16");
  test_case.problem.inputs["x"] = scaled(test_case.problem.find("x"), 0);
  TensorMap outputs = run_layer(test_case.problem, exact);
  EXPECT_EQ(judge_bit_exact({test_case, outputs, exact}).status(), Status::Skipped);
  EXPECT_EQ(judge_bounded({test_case, outputs, open}).status(), Status::Skipped);

  test_case.problem.inputs["topk_ids"] =
      Tensor::from_values(DType::I32, {6, 2}, std::vector<int32_t>(12, -1));
  EXPECT_EQ(judge_bit_exact({test_case, outputs, exact}).status(), Status::Pass);
  EXPECT_EQ(judge_bounded({test_case, outputs, open}).status(), Status::Pass);
  outputs["out"] = with_bit_flipped(outputs["out"], 3);
  EXPECT_EQ(judge_bounded({test_case, outputs, open}).status(), Status::Fail);
}

TEST(Verdicts, NoTokensPass) {
  const Case test_case = make_case("scheme=mxfp8 tokens=0");
  const TensorMap outputs = run_layer(test_case.problem, {});
  EXPECT_EQ(judge_bit_exact({test_case, outputs, {}}).status(), Status::Pass);
  EXPECT_EQ(judge_bounded({test_case, outputs, open_profile()}).status(), Status::Pass);
}

TEST(Legal, RefusesQuantizersThatNoKernelShips) {
  const auto objection = [](const std::string& scheme, const std::string& words) {
    return check_legal(declare(words), small_layer("scheme=" + scheme).problem).objection.value_or("legal");
  };
  EXPECT_EQ(objection("mxfp4", "x_quant=floor act_quant=ceil"), "legal");
  EXPECT_EQ(objection("mxfp4", "x_quant=floor/round=away"), "legal");
  EXPECT_THAT(objection("int8", "x_quant=aiter_ref"), HasSubstr("does not round to the nearest"));
  EXPECT_THAT(objection("fp8_block", "act_quant=vllm_group/round=truncate"), HasSubstr("does not round"));
  EXPECT_THAT(objection("mxfp4", "x_quant=even_ties_away"), HasSubstr("not one that a kernel ships"));
  EXPECT_THAT(objection("mxfp4", "x_quant=rceil/pow2=down"), HasSubstr("times the format's"));
  EXPECT_THAT(objection("bf16", "route_quant=int8:aiter_ref"), HasSubstr("route_quant"));
}

TEST(Legal, AnOwnQuantizerCannotExcuseAFault) {
  const auto objection = [](const char* scheme, const std::string& variant, bool has_static_scale = false) {
    return quantizer_objection({find_scheme(scheme).activations, has_static_scale}, variant)
        .value_or("legal");
  };
  EXPECT_THAT(objection("fp8_channel", "amax_cap=2"), HasSubstr("value, 2.6875, to 1.3 times the format's"));
  EXPECT_THAT(objection("int8", "amax_floor=1"), HasSubstr("times the format's"));
  EXPECT_THAT(objection("mxfp4", "rceil/scale_floor=0.125"), HasSubstr("times the format's"));
  EXPECT_THAT(objection("nvfp4", "ref/scale_floor=448"), HasSubstr("times the format's"));
  EXPECT_THAT(objection("mxfp8", "floor/qmax=8"), HasSubstr("times its qmax"));
  EXPECT_THAT(objection("fp8_block", "scale=binade/apply=ratio"), HasSubstr("stores 1.75 times the scale"));
  EXPECT_THAT(objection("fp8_tensor", "static/qmax=1", true), HasSubstr("clips at 1 "));
  EXPECT_THAT(objection("fp8_tensor", "vllm_tensor/qmax=224", true), HasSubstr("clips at 224"));
  EXPECT_EQ(objection("fp8_tensor", "vllm_tensor/qmax=224"), "legal");
  EXPECT_EQ(objection("fp8_channel", "vllm_token/amax_cap=1200"), "legal");
  const Problem with_scales = small_layer("scheme=fp8_tensor scales=static").problem;
  EXPECT_TRUE(check_legal(declare("x_quant=qmax=224"), with_scales).objection);
  EXPECT_TRUE(check_legal(declare("act_quant=qmax=224"), with_scales).objection);
}

TEST(Legal, EveryShippedQuantizerIsLegalAsAnOwnOne) {
  for (const std::string& name : scheme_names()) {
    const Quantization target = find_scheme(name).activations;
    if (!target.scaled()) continue;
    for (const bool has_static_scale : {false, target.takes_static_scale()}) {
      for (const std::string& variant : legal_quantizers(target, has_static_scale)) {
        EXPECT_EQ(quantizer_objection({target, has_static_scale}, variant + "/amax_floor=1e-4"), std::nullopt)
            << name << ' ' << variant;
      }
    }
  }
}

TEST(Legal, NamesWhatMustBeDeclared) {
  const Problem problem = small_layer("scheme=fp8_channel").problem;
  Profile profile = declare("unit=sm90_wgmma_fp8 scaling=row combine=by_slot");
  EXPECT_THAT(check_legal(profile, problem, "sm_90a").extras, ElementsAre());
  EXPECT_EQ(required_declaration(profile, problem, "sm_90"), open_profile());
  profile.gemm2.splits = 4;
  profile.gemm2.narrow_splits = true;
  profile.route_quant = {"mxfp8", "rceil"};
  EXPECT_THAT(check_legal(profile, problem, "cpu").extras,
              ElementsAre(HasSubstr("sm90_wgmma_fp8"), "split-K with 16-bit adds", HasSubstr("mxfp8")));
}

TEST(Legal, DrawsAreLegalCompleteAndVaried) {
  const Problem problem = small_layer("scheme=fp8_block").problem;
  std::set<std::string> units;
  std::set<std::string> extras;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const DrawnProfile drawn = draw_legal_profile(problem, seed);
    const Legality legality = check_legal(drawn.profile, problem, drawn.arch);
    ASSERT_FALSE(legality.objection) << *legality.objection;
    EXPECT_TRUE(is_complete(drawn.profile, problem));
    EXPECT_EQ(check_legal(drawn.declared, problem, drawn.arch).extras, legality.extras);
    if (find_unit(drawn.profile.gemm1.unit).evidence != UnitEvidence::Declared)
      units.insert(drawn.profile.gemm1.unit);
    for (const std::string& extra : legality.extras) extras.insert(extra.substr(0, 7));
  }
  EXPECT_EQ(units.size(), units_for(find_scheme("fp8_block")).size());
  EXPECT_EQ(extras.size(), 6);
  EXPECT_EQ(draw_legal_profile(problem, 7).profile, draw_legal_profile(problem, 7).profile);
}

TEST(Intervals, GridRoundsAsTheEncoderDoes) {
  const Random random(1);
  for (const Format* format : {&kBf16, &kFp16, &kE4m3, &kE4m3Fnuz, &kE2m1, &kInt8}) {
    const Grid grid(*format);
    for (int i = 0; i < 4000; ++i) {
      // Few bits, so that many are ties.
      const float value =
          std::ldexp(random.sign(i) * static_cast<float>(random.below(i, 1 << (i % 13))), i % 41 - 34);
      if (std::fabs(value) > grid.largest()) continue;
      ASSERT_EQ(grid.round(value), round_to(*format, value)) << format->name << " " << value;
    }
  }
  EXPECT_EQ(Grid(kFp16).round(-65520), -kUnbounded);
}

TEST(Intervals, HoldWhateverAQuantizerMakesOfValuesInsideThem) {
  const Random random(2);
  constexpr int64_t kCount = 512;
  for (const char* scheme : {"fp8_block", "fp8_channel_fnuz", "mxfp8", "mxfp4", "nvfp4", "int8"}) {
    const Quantization target = find_scheme(scheme).activations;
    const std::optional<float> static_scale = target.global_scale ? std::optional(0.01F) : std::nullopt;
    for (const std::string& variant : legal_quantizers(target, target.global_scale)) {
      for (const float width : {0.0F, 0.004F, 0.1F, 2.0F}) {
        std::vector<Interval> intervals(kCount);
        std::vector<float> inside(kCount);
        for (int64_t i = 0; i < kCount; ++i) {
          intervals[i] = Interval::point(round_to(kBf16, random.heavy(i))).widened(width);
          inside[i] = intervals[i].mid + width * (2 * random[0].uniform(i) - 1);
        }
        const InputQuantizer quantizer{target, variant, static_scale};
        quantize_intervals(quantizer, {}, 128, intervals);
        const std::vector<float> values =
            to_floats(dequantize(quantizer(f32_tensor({kCount / 128, 128}, inside))));
        for (int64_t i = 0; i < kCount; ++i)
          ASSERT_TRUE(intervals[i].contains(values[i])) << variant << " " << width;
      }
    }
  }
}

TEST(FloatRows, DotProductsEqualPlainLoops) {
  const Random random(3);
  FloatRows a(5, 19);
  FloatRows b(7, 19);
  int64_t next = 0;
  for (FloatRows* rows : {&a, &b}) {
    for (int64_t row = 0; row < rows->rows(); ++row) {
      for (float& value : (*rows)[row]) value = static_cast<float>(random.below(next++, 33) - 16);
    }
  }
  FloatRows out(5, 9);
  dot_rows(a, b, out, 2);
  for (int64_t m = 0; m < 5; ++m) {
    for (int64_t n = 0; n < 7; ++n) {
      float sum = 0;
      for (int64_t c = 0; c < 19; ++c) sum += a[m][c] * b[n][c];
      EXPECT_EQ(out[m][n + 2], sum);
    }
  }
}

Judgement bound(const Case& test_case, const TensorMap& outputs, const std::string& declared = "",
                const std::string& arch = "cpu") {
  return judge_bounded(
      {.test_case = test_case, .outputs = outputs, .profile = declare(declared), .arch = arch});
}

TEST(Bounded, NarrowsWithWhatIsKnown) {
  const Case test_case =
      make_case("scheme=fp8_channel experts=2 top_k=2 hidden=1024 intermediate=64 tokens=4");
  const TensorMap outputs = run_layer(test_case.problem, {});
  const double unknown_device = bound(test_case, outputs, "", "").outcome.evidence().bound_width.value();
  const double cpu = bound(test_case, outputs).outcome.evidence().bound_width.value();
  const double roundings =
      bound(test_case, outputs, "round=out combine=f32").outcome.evidence().bound_width.value();
  const double unit = bound(test_case, outputs, "round=out combine=f32 unit=exact x_quant=default")
                          .outcome.evidence()
                          .bound_width.value();
  EXPECT_EQ(bound(test_case, outputs, "", "sm_90").outcome.evidence().bound_width, unknown_device);
  EXPECT_EQ(bound(test_case, outputs, "", "x86_64").outcome.evidence().bound_width, cpu);
  EXPECT_EQ(bound(test_case, outputs, "", "gfx950").outcome.evidence().bound_width, unknown_device);
  EXPECT_LT(cpu, 0.7 * unknown_device);
  EXPECT_LT(roundings, cpu);
  EXPECT_LT(unit, 0.3 * roundings);
}

TEST(Bounded, TheWidthShowsErrorsThatCannotCancel) {
  const auto width = [](const std::string& data) {
    const Case test_case = small_layer("scheme=fp8_tensor data=" + data);
    return bound(test_case, run_layer(test_case.problem, {})).outcome.evidence().bound_width.value();
  };
  EXPECT_GT(width("constant"), width("dense"));
}

TEST(Bounded, AnExtraQuantizationMustBeDeclared) {
  const Case test_case = small_layer("scheme=bf16");
  for (const std::string key : {"gemm1_quant", "route_quant"}) {
    const TensorMap outputs = run_layer(test_case.problem, declare(key + "=mxfp8:rceil"));
    EXPECT_EQ(bound(test_case, outputs).status(), Status::Fail);
    EXPECT_EQ(bound(test_case, outputs, key + "=mxfp8").status(), Status::Pass);
  }
}

TEST(Bounded, NamesTheQuantizersThatFitOrTheNearest) {
  const Case test_case = small_layer("scheme=mxfp4");
  const Judgement mixed =
      bound(test_case, run_layer(test_case.problem, declare("x_quant=floor act_quant=ceil")));
  EXPECT_EQ(mixed.status(), Status::Pass);
  EXPECT_THAT(mixed.fitting_quantizers, ElementsAre("floor+ceil"));

  const Tensor out = run_layer(test_case.problem, declare("x_quant=even act_quant=even")).at("out");
  const Judgement off = bound(test_case, {{"out", scaled(out, 1.05F)}});
  EXPECT_EQ(off.status(), Status::Fail);
  EXPECT_THAT(off.outcome.message(), HasSubstr("with the nearest quantizer, even"));
  EXPECT_EQ(bound(test_case, {{"out", out}}, "x_quant=rceil").status(), Status::Fail);
}

TEST(Bounded, ASharedExpertInAnotherSchemeMayUseAnyLegalQuantizer) {
  const Case test_case = small_layer("scheme=bf16 shared=separate shared_scheme=mxfp4");
  const Profile profile = declare("combine=f32");
  LayerHooks hooks;
  hooks.quantize = [](Half, const Tensor& rows, InputQuantizer quantizer) {
    quantizer.variant = "floor";  // only the shared expert's is active
    return quantizer(rows);
  };
  const TensorMap outputs = run_layer(test_case.problem, profile, {.hooks = hooks});
  EXPECT_NE(outputs, run_layer(test_case.problem, profile));
  EXPECT_EQ(bound(test_case, outputs).status(), Status::Pass);
}

TEST(Bounded, TellsApartScaleRulesThatDifferOnlyAtATie) {
  Case test_case = small_layer("scheme=mxfp4");
  test_case.problem.inputs["x"] = changed(test_case.problem.find("x"), [](std::vector<float>& x) {
    for (size_t i = 0; i < x.size(); i += 32) x[i] = 12;
  });
  const Judgement judgement = bound(test_case, run_layer(test_case.problem, declare("x_quant=mx_nearest")));
  EXPECT_EQ(judgement.status(), Status::Pass);
  EXPECT_THAT(judgement.fitting_quantizers, Contains("mx_nearest+rceil"));
}

TEST(Bounded, CatchesTiesThatGoAwayFromZero) {
  for (const auto& [scheme, variant] : {std::pair("mxfp4", "rceil"), std::pair("nvfp4", "fast")}) {
    const Case test_case = small_layer(std::string("data=ties scheme=") + scheme);
    const std::string legal = std::string("x_quant=") + variant;
    EXPECT_EQ(bound(test_case, run_layer(test_case.problem, declare(legal))).status(), Status::Pass);
    EXPECT_EQ(bound(test_case, run_layer(test_case.problem, declare(legal + "/round=away"))).status(),
              Status::Fail);
  }
}

TEST(Bounded, AllowsTheWeightErrorThatItIsToldOf) {
  const Profile open = open_profile();
  for (const char* weight_on : {"weight_on=output", "weight_on=gemm1", "weight_on=input"}) {
    const Case test_case = small_layer(std::string("scheme=fp16 ") + weight_on);
    const Routing own{test_case.problem.find("topk_ids"),
                      scaled(test_case.problem.find("topk_weights"), 1.008F)};
    const TensorMap outputs = run_layer(test_case.problem, {}, {own});
    EXPECT_EQ(judge_bounded({test_case, outputs, open}).status(), Status::Fail);
    const Judgement judgement =
        judge_bounded({.test_case = test_case, .outputs = outputs, .profile = open, .weight_error = 0.008});
    EXPECT_EQ(judgement.status(), Status::Pass) << weight_on << judgement.outcome.message();
  }
}

TEST(Bounded, SampledTokensShareThePerTensorScaleOfAll) {
  const Case test_case = small_layer("scheme=fp8_tensor data=outliers");
  const TensorMap outputs = run_layer(test_case.problem, {});
  for (int64_t token = 0; token < 6; ++token) {
    const Judgement judgement =
        judge_bounded({test_case, outputs, declare("round=out unit=exact"), {}, {{token}}});
    EXPECT_EQ(judgement.status(), Status::Pass);
    EXPECT_EQ(judgement.outcome.evidence().elements, 128);
  }
}

TEST(Bounded, NamesTheFirstStageOutOfBounds) {
  const Case test_case = small_layer("scheme=fp8_block");
  for (const std::string stage : {"gemm1", "act", "gemm2", "weighted"}) {
    const StageTap tap = [&](std::string_view seen, const ExpertRoutes&, std::span<float> rows) {
      for (size_t i = 0; seen == stage && i < 16; ++i) rows[i] *= -2;
    };
    const Judgement judgement = bound(
        test_case, run_layer(test_case.problem, declare("combine=f32"), {.stages = kAllStages, .tap = tap}));
    ASSERT_EQ(judgement.status(), Status::Fail) << stage;
    EXPECT_EQ(judgement.mismatch->stage, stage);
  }
}

TEST(Bounded, ABoundThatZerosWouldMeetIsSkipped) {
  const Case test_case = small_layer("scheme=bf16");
  const TensorMap outputs = run_layer(test_case.problem, {});
  const Judgement judgement = judge_bounded(
      {.test_case = test_case, .outputs = outputs, .profile = open_profile(), .weight_error = 1.5});
  EXPECT_EQ(judgement.status(), Status::Skipped);
  EXPECT_THAT(judgement.outcome.message(), HasSubstr("zeros would pass"));
}

TEST(Bounded, DoesNotDependOnTheThreadCount) {
  const Case test_case = small_layer("scheme=int8 shared=gated");
  const TensorMap outputs = run_layer(test_case.problem, declare("round=gemm1,act,out"));
  const int before = thread_count();
  std::set<std::pair<double, double>> results;
  for (const int threads : {1, 2, 7}) {
    set_thread_count(threads);
    const Judgement judgement = bound(test_case, outputs);
    results.emplace(judgement.outcome.evidence().bound_width.value(), judgement.bound_used);
  }
  set_thread_count(before);
  EXPECT_EQ(results.size(), 1);
}

TEST(Bounded, PassesKernelsRecordedOnAGpuWithNothingDeclared) {
  SKIP_WITHOUT_VECTORS();
  int judged = 0;
  for (const auto& entry : std::filesystem::directory_iterator(testing::vectors_dir() / "kernels")) {
    if (entry.path().extension() != ".safetensors") continue;
    const Case test_case = read_case_file(entry.path());
    const Tensor out = test_case.recorded.at("out");
    const Judgement judgement = bound(test_case, {{"out", out}}, "", "sm_90");
    EXPECT_EQ(judgement.status(), Status::Pass) << entry.path() << judgement.outcome.message();
    EXPECT_EQ(bound(test_case, {{"out", scaled(out, 1.1F)}}, "", "sm_90").status(), Status::Fail)
        << entry.path();
    ++judged;
  }
  EXPECT_GT(judged, 0);
}

Judgement judge_alone(const Case& test_case, const TensorMap& outputs, const std::string& declared = "",
                      const std::string& arch = "cpu") {
  return judge_op({.test_case = test_case, .outputs = outputs, .profile = declare(declared), .arch = arch});
}

TEST(Ops, OneQuantizerMustFitEveryCodeAndScale) {
  const Case test_case = make_case("op=quantize scheme=mxfp4 tokens=16");
  TensorMap outputs = run_op(test_case.problem, declare("x_quant=even"));
  EXPECT_THAT(judge_alone(test_case, outputs).fitting_quantizers, ElementsAre("even"));
  EXPECT_EQ(judge_alone(test_case, outputs, "x_quant=even").status(), Status::Pass);
  EXPECT_EQ(judge_alone(test_case, outputs, "x_quant=floor").mismatch.value().stage, "scale");
  outputs["q"] = with_bit_flipped(outputs["q"], 9);
  const Judgement judgement = judge_alone(test_case, outputs);
  EXPECT_THAT(judgement.outcome.message(), HasSubstr("even comes nearest"));
  EXPECT_EQ(count_wrong(judgement.mismatch.value()), 1);
}

TEST(Ops, AnApproximateDivisionIsLegalButAnotherRoundingIsNot) {
  const Case dense = make_case("op=quantize scheme=fp8_block tokens=16");
  TensorMap outputs = run_op(dense.problem, {});
  outputs["scale"] = scaled(outputs["scale"], 1 + 0x1p-22F);
  const Judgement judgement = judge_alone(dense, outputs);
  EXPECT_EQ(judgement.status(), Status::Pass);
  EXPECT_EQ(judgement.outcome.verdict(), Verdict::Bounded);
  EXPECT_EQ(judge_alone(dense, outputs, "x_quant=default").status(), Status::Fail);
  EXPECT_EQ(judge_alone(dense, run_op(dense.problem, declare("x_quant=vllm_group/round=truncate"))).status(),
            Status::Fail);

  const Case ties = make_case("op=quantize scheme=nvfp4 tokens=4 data=ties");
  EXPECT_EQ(judge_alone(ties, run_op(ties.problem, declare("x_quant=fast/round=away"))).status(),
            Status::Fail);
}

TEST(Ops, CodesUnderAScaleOfZeroNeedOnlyBeFinite) {
  const Case test_case = make_case("op=quantize scheme=fp8_channel tokens=16 data=zeros");
  const auto status = [&](const std::string& nan_rule) {
    // With no floor, a row of zeros gets the scale 0, and its codes are what becomes of 0 / 0.
    const TensorMap outputs = run_op(test_case.problem, declare("x_quant=nan=" + nan_rule));
    EXPECT_THAT(to_floats(outputs.at("scale")), Contains(0.0F));
    return judge_alone(test_case, outputs, "x_quant=nan=max").status();
  };
  EXPECT_EQ(status("min"), Status::Pass);
  EXPECT_EQ(status("keep"), Status::Fail);
}

TEST(Ops, AGemmIsHeldToItsUnitOrItsDevice) {
  const Case test_case = make_case("op=gemm scheme=fp8_channel hidden=1024 intermediate=32 tokens=8");
  const std::string hopper = "unit=sm90_wgmma_fp8 scaling=row epilogue=";
  const TensorMap outputs = run_op(test_case.problem, declare(hopper));
  EXPECT_EQ(judge_alone(test_case, outputs, hopper).outcome.verdict(), Verdict::BitExact);
  EXPECT_EQ(judge_alone(test_case, outputs, hopper).status(), Status::Pass);
  EXPECT_EQ(judge_alone(test_case, {{"out", with_bit_flipped(outputs.at("out"), 5)}}, hopper).status(),
            Status::Fail);
  EXPECT_EQ(judge_alone(test_case, outputs, "", "sm_90").status(), Status::Pass);
  EXPECT_EQ(judge_alone(test_case, outputs, "", "cpu").status(), Status::Fail);

  const Tensor exact = run_op(test_case.problem, {}).at("out");
  EXPECT_EQ(judge_alone(test_case, {{"out", changed(exact, [](auto& values) { round_all(kBf16, values); })}})
                .status(),
            Status::Pass);
  EXPECT_EQ(judge_alone(test_case, {{"out", scaled(exact, 1.001F)}}).status(), Status::Fail);
}

TEST(Ops, AnActivationsWidthIsThatOfATypicalValue) {
  const Case clamped = make_case("op=activation bf16 data=exhaustive limit=10 tokens=512 intermediate=128");
  const double width =
      judge_alone(clamped, run_op(clamped.problem, {})).outcome.evidence().bound_width.value();
  EXPECT_GT(width, 0);
  EXPECT_LT(width, 0x1p-6);
}

TEST(Ops, AnActivationMayTakeAnyLegalSteps) {
  const Case test_case = make_case("op=activation scheme=bf16 data=exhaustive tokens=512 intermediate=128");
  for (const char* words : {"act_math=tanh round=act_steps,act_fn", "act_math=divide round="}) {
    const TensorMap outputs = run_op(test_case.problem, declare(words));
    EXPECT_EQ(judge_alone(test_case, outputs).status(), Status::Pass)
        << judge_alone(test_case, outputs).outcome.message();
    EXPECT_EQ(judge_alone(test_case, outputs, words).outcome.verdict(), Verdict::BitExact);
  }
  Case gelu = make_case("op=activation scheme=fp16 activation=gelu");
  const TensorMap outputs = run_op(gelu.problem, {});
  std::get<ActivationSpec>(gelu.problem.op).activation.kind = ActivationKind::GeluTanh;
  EXPECT_EQ(judge_alone(gelu, outputs).status(), Status::Fail);
}

TEST(Ops, ALayoutIsComparedByteByByte) {
  const Case test_case = make_case("op=layout scheme=mxfp8 layout=canonical experts=2");
  TensorMap outputs = run_op(test_case.problem, {});
  EXPECT_EQ(judge_alone(test_case, outputs).status(), Status::Pass);
  outputs["out_w2_scale"] = with_bit_flipped(outputs["out_w2_scale"], 77);
  const Judgement judgement = judge_alone(test_case, outputs);
  EXPECT_EQ(judgement.mismatch.value().stage, "out_w2_scale");
  EXPECT_EQ(count_wrong(*judgement.mismatch), 1);
}

TEST(Ops, AiterScalePaddingMayHoldAnything) {
  const Case test_case =
      make_case("op=layout scheme=mxfp4 layout=aiter experts=2 hidden=128 intermediate=128");
  TensorMap outputs = run_op(test_case.problem, {});
  const Tensor scales = outputs.at("out_w2_scale");
  std::set<Status> statuses;
  for (int64_t byte = 0; byte < 8; ++byte) {
    outputs["out_w2_scale"] = with_bit_flipped(scales, byte);
    statuses.insert(judge_alone(test_case, outputs).status());
  }
  EXPECT_THAT(statuses, ElementsAre(Status::Pass, Status::Fail));
}

}  // namespace
}  // namespace moecheck
