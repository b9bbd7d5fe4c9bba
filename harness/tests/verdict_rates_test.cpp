// Measures the verdicts. The reference under a legal profile stands in for a correct kernel, which declares
// only what it must, and mutants of its result for faulty ones. MOECHECK_CASES and MOECHECK_SEED choose the
// sample.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "cases/files/json.h"
#include "cases/generate/case_line.h"
#include "harness/judge/ops.h"
#include "harness/median.h"
#include "harness/tests/support/drawn_profile.h"
#include "harness/verdicts/bound/bounded.h"
#include "harness/verdicts/bound/common_gain.h"
#include "harness/verdicts/lattice/lattice.h"
#include "harness/verdicts/probe/probe.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/named_profiles.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::stoll(text);
}

// Keys that the line cannot take are left out.
void try_keys(CaseLine& line, const std::string& words) {
  try {
    line = with_keys(line, words);
  } catch (const InputError&) {
    return;
  }
}

// These have a sweep of their own, so that each seed of the others keeps its case.
bool is_of_data_path(const std::string& words) {
  return std::ranges::any_of(
      std::array{"rows=", "alignment=", "expected_rows=", "quantized_x=", "scale_layout=", "dispatch=",
                 "redundant=", "replica_choice=", "rank_scales="},
      [&](const char* key) { return words.starts_with(key); });
}

void add_options(Dice& dice, CaseLine& line) {
  if (line.tokens > 1 && dice.one_in(16)) try_keys(line, "nan_rows=1");
  const CaseLine plain = line;
  for (const std::vector<std::string>& values : options_to_try(line.op)) {
    if (is_of_data_path(values.front())) continue;
    if (dice.one_in(line.op == Op::MoeLayer ? 4 : 2)) try_keys(line, dice.pick(values));
  }
  // Few routers say what they do with NaN.
  if (line.nan_rows > 0 && line.route != RouteFrom::Given) line = plain;
}

CaseLine draw_line(Dice& dice, int64_t seed) {
  const std::string op = dice.one_in(8) ? dice.pick({"gemm", "gemm", "quantize", "activation"}) : "moe_layer";
  CaseLine line = parse_case_line(fmt::format("op={} scheme=fp8_block seed={}", op, seed));
  try_keys(line, "scheme=" + dice.pick(scheme_names()));
  for (const char* option : {"dtype=fp16", "fnuz=true", "group_size=32"}) {
    if (dice.one_in(3)) try_keys(line, option);
  }
  const bool long_sums = dice.one_in(12);
  const bool long_input = long_sums && (op == "gemm" || !dice.one_in(3));
  try_keys(line,
           fmt::format("hidden={}",
                       long_input ? 4096 : dice.pick<int>({32, 64, 96, 128, 256, long_sums ? 128 : 512})));
  try_keys(line, fmt::format("intermediate={}", long_sums && !long_input
                                                    ? 4096
                                                    : dice.pick<int>({32, 64, 128, long_sums ? 32 : 256})));
  try_keys(line, fmt::format("tokens={}", dice.pick<int>({1, 1, 2, 3, 5, 8, long_sums ? 2 : 17})));
  const int64_t experts = long_sums ? 2 : dice.pick<int>({2, 4, 4, 8});
  try_keys(line, fmt::format("experts={} top_k={}", experts,
                             std::min<int64_t>(experts, dice.pick<int>({1, 2, 2, 4, 8}))));
  add_options(dice, line);
  const std::vector<std::string> kinds(kDataNames.names.begin(), kDataNames.names.end());
  for (int attempt = 0; attempt < 2 && line.data == Data::Dense; ++attempt)
    try_keys(line, "data=" + dice.pick(kinds));
  return line;
}

// A named profile, where it runs the case and is legal, or else a drawn one.
DrawnProfile draw_kernel(Dice& dice, const CaseLine& line, const Problem& problem, int64_t seed) {
  if (line.op == Op::MoeLayer && dice.one_in(3)) {
    for (int attempt = 0; attempt < 4; ++attempt) {
      const std::optional<Profile> named = named_profile(dice.pick(named_profiles()).name, problem);
      if (named && !check_legal(*named, problem).objection)
        return {*named, required_declaration(*named, problem), ""};
    }
  }
  DrawnProfile drawn = draw_legal_profile(problem, seed);
  if (line.op != Op::MoeLayer || !dice.one_in(10)) return drawn;
  Profile weighing_act = drawn.profile;
  weighing_act.weighs_act = true;
  if (check_legal(weighing_act, problem).objection) return drawn;
  return {weighing_act, required_declaration(weighing_act, problem, drawn.arch), drawn.arch};
}

// Real backends declare anything between the least and all.
Profile declare_some(Dice& dice, const DrawnProfile& kernel) {
  Params declared = to_params(kernel.declared);
  const Params all = to_params(kernel.profile);
  const std::vector<std::vector<std::string>> fields{
      {"round"},        {"combine"},
      {"epilogue"},     {"x_quant"},
      {"act_quant"},    {"act_math", "gelu", "gelu_tanh"},
      {"routed_scale"}, {"unit", "interval", "scaling", "splits", "interleave", "scale_dtype"}};
  for (const std::vector<std::string>& keys : fields) {
    if (dice.one_in(2)) continue;
    for (const auto& [key, value] : all.entries()) {
      if (std::ranges::count(keys, key.substr(key.find('.') + 1)) > 0) declared.set(key, value);
    }
  }
  return profile_from_params(declared);
}

TensorMap with_out(const Problem& problem, const std::vector<float>& values) {
  const TensorType type = output_types(problem).at("out");
  return {{"out", encode_all(float_format(type.dtype), type.shape, values)}};
}

struct Draw {
  CaseLine line;
  std::string description;
  Judgement judgement;
};

// A run fails when no quantizer fits all its cases, so leaving out the true one is a false alarm too.
void require_true_quantizer(const CaseLine& line, const Profile& kernel, const Profile& declared,
                            Judgement& judgement) {
  const std::vector<std::string> listed = legal_quantizers(line.scheme.activations, line.static_scales);
  if (std::ranges::count(listed, kernel.x_quant) == 0 || std::ranges::count(listed, kernel.act_quant) == 0)
    return;
  if (judgement.fitting_quantizers.empty()) return;
  if (!declared.is_open(ProfileField::XQuant) || !declared.is_open(ProfileField::ActQuant)) return;
  const std::string name =
      kernel.x_quant == kernel.act_quant ? kernel.x_quant : kernel.x_quant + "+" + kernel.act_quant;
  if (std::ranges::count(judgement.fitting_quantizers, name) > 0) return;
  judgement.outcome = Failure{.kind = FailureKind::MixedQuantizers,
                              .cause = cause::MixedQuantizers{judgement.fitting_quantizers, {name}}};
}

// `keys` are set on the drawn line where it takes them.
Draw judge_correct_kernel(int64_t seed, const std::vector<std::string>& keys = {}) {
  Dice dice(~static_cast<uint64_t>(seed));  // the profile is drawn from `seed` itself
  CaseLine line = draw_line(dice, seed);
  for (const std::string& words : keys) try_keys(line, words);
  const Case test_case = generate(line);
  const Problem& problem = test_case.problem;
  const DrawnProfile kernel = draw_kernel(dice, line, problem, seed);
  const Profile declared = dice.one_in(4) ? declare_some(dice, kernel) : kernel.declared;
  TensorMap outputs = line.op == Op::MoeLayer
                          ? run_layer(problem, kernel.profile, {.stages = {"topk_ids", "topk_weights"}})
                          : run_op(problem, kernel.profile);
  Submission submission{.test_case = test_case, .outputs = outputs, .profile = declared, .arch = kernel.arch};
  if (line.op == Op::MoeLayer) {
    submission.routing = {outputs.at("topk_ids"), outputs.at("topk_weights")};
    outputs = with_out(problem, to_floats(outputs.at("out")));
  }
  Judgement judgement = test_case.probe ? judge_probe(submission) : Judgement();
  if (judgement.status() == Status::Skipped)
    judgement =
        line.op == Op::MoeLayer ? judge_lattice_first(submission, judge_bounded) : judge_op(submission);
  if (line.op == Op::MoeLayer && judgement.status() == Status::Pass)
    judgement = find_common_gain(submission, judgement.outcome.evidence()).value_or(judgement);
  if (line.op == Op::MoeLayer) require_true_quantizer(line, kernel.profile, declared, judgement);
  judgement.mismatch.reset();

  std::string description = fmt::format("{}\n  on '{}' by", to_string(line), kernel.arch);
  for (const Params params = to_params(kernel.profile); const auto& [key, value] : params.entries()) {
    description += fmt::format(" {}{}={}", to_params(declared).has(key) ? "" : "?", key, to_string(value));
  }
  return {line, description, judgement};
}

void print_rates(const std::vector<Draw>& draws) {
  std::map<std::string, std::map<Status, int>> counts;
  std::map<std::string, std::vector<double>> widths;
  std::map<int, int> used;
  for (const Draw& draw : draws) {
    const Judgement& judgement = draw.judgement;
    const Verdict verdict = judgement.outcome.verdict().value_or(Verdict::Bounded);
    ++counts[fmt::format("{} {}", kOpNames.name(draw.line.op), name_of(verdict))][judgement.status()];
    if (draw.line.op != Op::MoeLayer || verdict != Verdict::Bounded) continue;
    ++used[static_cast<int>(std::min(judgement.bound_used, 1.0) * 10)];
    if (judgement.outcome.evidence().bound_width)
      widths[std::string(draw.line.scheme.name)].push_back(*judgement.outcome.evidence().bound_width);
  }
  for (auto& [name, count] : counts) {
    fmt::print("{:22} {:5} passed {:4} skipped {:4} failed\n", name, count[Status::Pass],
               count[Status::Skipped], count[Status::Fail]);
  }
  for (const auto& [scheme, values] : widths)
    fmt::print("{:12} median bound {:.1f}%\n", scheme, 100 * median_of(values));
  for (const auto& [tenth, count] : used)
    fmt::print("{:5} cases used {}% to {}% of their tightest limit\n", count, 10 * tenth, 10 * tenth + 10);
}

TEST(VerdictRates, CorrectKernelsShowNoCommonGain) {
  const int64_t first = setting("MOECHECK_SEED", 0);
  std::vector<Draw> draws(setting("MOECHECK_CASES", 200) / 5);
  parallel_for(std::ssize(draws), [&](int64_t i) {
    Dice dice(first + i);
    const std::string scheme =
        dice.pick({"fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4_a8", "int8"});
    const std::string data = dice.pick({"dense", "normal", "outliers", "means", "constant", "low_rank",
                                        "repeated", "wide", "tiny", "ties", "saturating"});
    draws[i] = judge_correct_kernel(
        first + i, {"scheme=" + scheme, "data=" + data, dice.pick({"tokens=8", "tokens=12", "tokens=33"})});
  });
  for (const Draw& draw : draws)
    EXPECT_NE(draw.judgement.status(), Status::Fail)
        << draw.description << "\n  " << draw.judgement.outcome.message();
}

// A loader that rounds the scales under an open GEMM, and kernels that overflow fp16 in a probe's idle
// channel.
TEST(VerdictRates, RareLegalHabitsPass) {
  for (const int64_t seed : {10001741, 10002204, 10002218}) {
    const Draw draw = judge_correct_kernel(seed);
    EXPECT_EQ(draw.judgement.status(), Status::Pass) << draw.description;
  }
}

TEST(VerdictRates, CorrectKernelsOfTheDataPathNeverFail) {
  const int64_t first = setting("MOECHECK_SEED", 0);
  std::vector<Draw> draws(setting("MOECHECK_CASES", 200) / 4);
  parallel_for(std::ssize(draws), [&](int64_t i) {
    Dice dice(first + i);
    std::vector<std::string> keys;
    for (const std::vector<std::string>& values : options_to_try(Op::MoeLayer)) {
      if (is_of_data_path(values.front()) && dice.one_in(2)) keys.push_back(dice.pick(values));
    }
    draws[i] = judge_correct_kernel(first + i, keys);
  });
  for (const Draw& draw : draws)
    EXPECT_NE(draw.judgement.status(), Status::Fail)
        << draw.description << "\n  " << draw.judgement.outcome.message();
  const auto status = [](const Draw& draw) { return draw.judgement.status(); };
  EXPECT_GE(std::ranges::count(draws, Status::Pass, status), std::ssize(draws) * 4 / 5);
}

TEST(VerdictRates, CorrectKernelsNeverFail) {
  const int64_t first = setting("MOECHECK_SEED", 0);
  std::vector<Draw> draws(setting("MOECHECK_CASES", 200));
  parallel_for(std::ssize(draws), [&](int64_t i) {
    try {
      draws[i] = judge_correct_kernel(first + i);
    } catch (const std::exception& error) {
      draws[i] = {.description = fmt::format("seed {}", first + i),
                  .judgement = {quoting(FailureKind::MalformedOutput, error.what())}};
    }
  });
  print_rates(draws);
  int64_t passed = 0;
  for (const Draw& draw : draws) {
    passed += draw.judgement.status() == Status::Pass ? 1 : 0;
    if (draw.judgement.status() == Status::Fail)
      ADD_FAILURE() << draw.description << "\n  " << draw.judgement.outcome.message();
  }
  EXPECT_GE(passed, std::ssize(draws) * 9 / 10) << "too many cases proved nothing";
}

// A faulty kernel's `out`, from the problem and the profile that it would otherwise follow.
struct Mutant {
  std::string name;
  std::function<std::vector<float>(const Problem&, const Profile&)> run;
};

Mutant on_output(std::string name, const std::function<void(std::vector<float>&)>& change) {
  return {std::move(name), [change](const Problem& problem, const Profile& profile) {
            std::vector<float> out = to_floats(run_layer(problem, profile).at("out"));
            change(out);
            return out;
          }};
}

Mutant on_stage(std::string name, const std::string& stage,
                const std::function<void(const ExpertRoutes&, int64_t, std::span<float>)>& change) {
  const StageTap tap = [=](std::string_view seen, const ExpertRoutes& routes, std::span<float> rows) {
    const size_t width = rows.size() / routes.tokens.size();
    for (int64_t route = 0; seen == stage && route < routes.size(); ++route)
      change(routes, route, rows.subspan(route * width, width));
  };
  return {std::move(name), [tap](const Problem& problem, const Profile& profile) {
            return to_floats(run_layer(problem, profile, {.tap = tap}).at("out"));
          }};
}

Mutant on_weights(std::string name, const std::function<float(int64_t route, int32_t id)>& factor) {
  return {std::move(name), [factor](const Problem& problem, const Profile& profile) {
            Routing routing{problem.find("topk_ids"), problem.find("topk_weights").clone()};
            for (int64_t route = 0; route < routing.ids.size(); ++route) {
              routing.weights.mutable_values<float>()[route] *=
                  factor(route, routing.ids.values<int32_t>()[route]);
            }
            return to_floats(run_layer(problem, profile, {routing}).at("out"));
          }};
}

void scale(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

std::vector<Mutant> mutants() {
  return {
      on_output("gain of 1.02", [](std::vector<float>& out) { scale(out, 1.02F); }),
      on_output("zeros", [](std::vector<float>& out) { scale(out, 0); }),
      on_output("one NaN", [](std::vector<float>& out) { out[out.size() / 3] = std::nanf(""); }),
      on_output("one element off by its row's largest",
                [](std::vector<float>& out) { out[77] += std::ranges::max(std::span(out).first(256)); }),
      on_weights("one route dropped", [](int64_t route, int32_t) { return route == 11 ? 0.0F : 1.0F; }),
      on_weights("gain of 1.1 on one expert", [](int64_t, int32_t id) { return id == 2 ? 1.1F : 1.0F; }),
      on_stage("gate and up swapped", "gemm1",
               [](const ExpertRoutes&, int64_t, std::span<float> z) {
                 std::ranges::rotate(z, z.begin() + std::ssize(z) / 2);
               }),
      on_stage("32 rows of one expert's W13 scaled by 2", "gemm1",
               [](const ExpertRoutes& routes, int64_t, std::span<float> z) {
                 if (routes.id == 1) scale(z.last(32), 2);
               }),
      {"clamp dropped",
       [](Problem problem, const Profile& profile) {
         layer_spec(problem).activation.limit.reset();
         return to_floats(run_layer(problem, profile).at("out"));
       }},
  };
}

// The kernel is correct but for one token, and declares nothing, not even its device.
TEST(VerdictRates, AWrongRowDoesNotChooseTheBoundThatExcusesIt) {
  const Case test_case = generate(parse_case_line(fmt::format(
      "fp8_block hidden=256 experts=8 tokens=33 data=normal seed={}", setting("MOECHECK_SEED", 0))));
  const std::vector<float> right = to_floats(run_layer(test_case.problem, Profile()).at("out"));
  const Profile open = open_profile();
  for (const float gain : {0.8F, 1.25F}) {
    std::vector<Status> statuses(33);
    parallel_for(33, [&](int64_t token) {
      std::vector<float> out = right;
      scale(std::span(out).subspan(token * 256, 256), gain);
      const TensorMap outputs = with_out(test_case.problem, out);
      statuses[token] = judge_bounded({.test_case = test_case, .outputs = outputs, .profile = open}).status();
    });
    EXPECT_EQ(std::ranges::count(statuses, Status::Fail), 33) << gain;
  }
}

// In these narrow layers, the first row's errors are too large for the norm to be linear in them.
TEST(VerdictRates, ARowThatANormMakesLooseIsComparedAndCountsTowardTheWidth) {
  for (const std::string line : {"nvfp4 top_k=1 tokens=4 seed=7", "mxfp4 top_k=1 tokens=17 seed=72"}) {
    const Case test_case =
        generate(parse_case_line(line + " experts=4 hidden=64 intermediate=64 latent=64 latent_norm=true"));
    const auto with_gain = [&](float gain) {
      std::vector<float> out = to_floats(run_layer(test_case.problem, Profile()).at("out"));
      scale(std::span(out).first(64), gain);
      const TensorMap outputs = with_out(test_case.problem, out);
      return judge_bounded({.test_case = test_case, .outputs = outputs, .profile = open_profile()}).outcome;
    };
    const Outcome right = with_gain(1);
    EXPECT_NE(right.status(), Status::Fail) << line;
    EXPECT_EQ(right.evidence().elements, test_case.problem.find("x").size()) << line;
    EXPECT_GT(right.evidence().bound_width.value(), 0.1) << line;
    EXPECT_EQ(with_gain(16).status(), Status::Fail) << line;
  }
}

Judgement judge_undeclared(const std::string& line, const std::string& fields,
                           const std::string& arch = "gfx90a") {
  const Case test_case = generate(parse_case_line(line));
  const Profile kernel = profile_from_params(params_from_json_text(fields));
  const TensorMap outputs = run_op(test_case.problem, kernel);
  const Profile declared = required_declaration(kernel, test_case.problem, arch);
  return judge_bounded({.test_case = test_case, .outputs = outputs, .profile = declared, .arch = arch});
}

void expect_passes(const std::string& line, const std::string& fields, const std::string& arch = "gfx90a") {
  const Judgement judgement = judge_undeclared(line, fields, arch);
  EXPECT_EQ(judgement.status(), Status::Pass) << judgement.outcome.message();
}

TEST(VerdictRates, ACodeThatFlipsDoesNotRuleOutTheKernelsQuantizer) {
  expect_passes(
      "mxfp4_a8 experts=4 hidden=32 activation=situ gated=false routed_scale=2 tokens=17 data=low_rank "
      "seed=9079",
      R"({"round": "act_steps,act,gemm2,out", "combine": "by_expert", "x_quant": "floor", "act_quant": "floor",
                    "unit": "cdna2", "scaling": "block_swapped"})");
}

// Under some quantizers a row's errors are large behind the norm, which is no reason to prefer them.
TEST(VerdictRates, ALooseRowDoesNotRuleOutTheKernelsQuantizer) {
  const Judgement judgement = judge_undeclared(
      "mxfp4 experts=8 top_k=8 hidden=64 intermediate=64 latent=64 latent_norm=true routing.scale=2.5 "
      "router_bias=true tokens=2 seed=10003010",
      R"({"round": "weight,gemm1,act_steps,act_fn,act,out", "combine": "f32", "act_math": "divide",
          "x_quant": "even", "act_quant": "even", "unit": "sm89_fp8", "interval": 32, "scaling": "block_product"})",
      "sm_89");
  EXPECT_NE(judgement.status(), Status::Fail) << judgement.outcome.message();
}

// Behind a ReLU, quantizing h under powers of two is much like quantizing GEMM1's output as MXFP8.
TEST(VerdictRates, AQuantizerOfHDoesNotStandInForThatOfGemm1) {
  const Case test_case = generate(parse_case_line(
      "fp8_block experts=2 hidden=96 intermediate=32 activation=relu gated=false limit=7 weight_on=gemm1 "
      "routed_scale=0.5 shared=separate ep=2 tokens=33 data=ties seed=20001390"));
  const Profile kernel = profile_from_params(params_from_json_text(
      R"({"round": "weight,act_fn,gemm2,weighted,out", "gemm1_quant": "mxfp8:rceil",
          "x_quant": "sglang_group_triton/apply=ratio", "act_quant": "sglang_group_triton/apply=ratio",
          "unit": "sm90_wgmma_fp8", "interval": 64, "scaling": "block_product"})"));
  const Profile declared = profile_from_params(
      params_from_json_text(R"({"gemm1_quant": "mxfp8", "x_quant": "sglang_group_triton/apply=ratio"})"));
  const TensorMap outputs = run_layer(test_case.problem, kernel);
  const Judgement judgement =
      judge_bounded({.test_case = test_case, .outputs = outputs, .profile = declared, .arch = "sm_90"});
  EXPECT_EQ(judgement.status(), Status::Pass) << judgement.outcome.message();
}

// W2 hands single values of h on, so here it is much like quantizing each route.
TEST(VerdictRates, AQuantizerOfHDoesNotStandInForThatOfTheRoutes) {
  expect_passes(
      "fp8_block experts=8 top_k=1 hidden=64 intermediate=256 route=logits routing.nan=zero tokens=17 "
      "data=probe_x seed=300370",
      R"({"round": "weight,act_steps,out", "route_quant": "mxfp8:mx_nearest", "x_quant": "fp8_group128",
          "act_quant": "vllm_group", "unit": "sm100_mxfp8", "scaling": "block_unfused"})",
      "sm_100");
}

TEST(VerdictRates, AnOpenQuantizerOfGemm1DoesNotWidenTheBound) {
  const Case test_case = generate(parse_case_line("fp16 experts=2 hidden=128 intermediate=64 tokens=3"));
  for (const std::string& variant : legal_quantizers(find_scheme("mxfp8").activations, false)) {
    Profile declared = open_profile();
    declared.gemm1_quant = {"mxfp8", variant};
    const TensorMap outputs = run_layer(test_case.problem, {.gemm1_quant = declared.gemm1_quant});
    const auto width = [&] {
      const Judgement judgement =
          judge_bounded({.test_case = test_case, .outputs = outputs, .profile = declared});
      EXPECT_EQ(judgement.status(), Status::Pass) << variant << ": " << judgement.outcome.message();
      return judgement.outcome.evidence().bound_width.value();
    };
    const double named = width();
    declared.gemm1_quant->variant.clear();
    EXPECT_NEAR(width(), named, named / 10) << variant;
  }
}

TEST(VerdictRates, AQuantizedRouteMayBeAsFarOffAsItsCode) {
  expect_passes("mxfp4_a16 dtype=fp16 experts=2 hidden=4096 shared=gated tokens=1 data=ties seed=11035",
                R"({"round": "weight,gemm1,gemm2,out", "combine": "f32", "act_math": "sigmoid",
                    "route_quant": "mxfp8:ceil", "unit": "cdna2", "scaling": "dequantize"})");
}

TEST(VerdictRates, ASharedExpertInItsOwnSchemeKeepsDeclaredWideActivations) {
  expect_passes(
      "mxfp4_a8 dtype=fp16 experts=2 intermediate=32 expert_bias=true shared=separate "
      "shared_intermediate=128 "
      "shared_scheme=fp8_block tokens=3 data=saturating seed=5009729",
      R"({"round": "out", "x_quant": "flashinfer", "act_quant": "none"})");
}

// A quarter of h is 7, or just below it, which is half way between two codes.
TEST(VerdictRates, ValuesAtTheClampMayAllFlipTogether) {
  const Judgement judgement = judge_undeclared(
      "mxfp4 experts=4 top_k=4 hidden=512 intermediate=256 gated=false alpha=1.702 limit=7 tokens=3 "
      "seed=7007879",
      R"({"round": "gemm1,act_steps,act,weighted,out", "act_math": "sigmoid", "combine": "f32"})");
  EXPECT_EQ(judgement.status(), Status::Skipped) << judgement.outcome.message();
  EXPECT_TRUE(judgement.outcome.evidence().is_too_loose());
}

TEST(VerdictRates, EqualSumsWithOtherBiasesErrApart) {
  const Judgement judgement = judge_undeclared(
      "mxfp8 experts=4 activation=relu latent=128 expert_bias=true tp=2 tp_rank=1 ep=3 ep_rank=1 "
      "routing.scale=2.5 load=no_expert tokens=1 data=constant seed=9003437",
      R"({"round": "weight,act_steps,act,gemm2,out", "combine": "f32", "epilogue": "bias", "x_quant": "ceil", "act_quant": "aiter_kernel"})");
  EXPECT_NE(judgement.status(), Status::Fail) << judgement.outcome.message();
}

TEST(VerdictRates, AUnitMayFlushTheSubnormalsOfAProbesX) {
  const Case test_case =
      generate(parse_case_line("mxfp4_a16 dtype=fp16 experts=4 top_k=4 hidden=128 intermediate=256 "
                               "load=empty tokens=17 row_padding=64 "
                               "data=probe_x seed=6008183"));
  Profile kernel;
  kernel.gemm1 = {.unit = "cdna2", .scaling = Scaling::BlockUnfused};
  const TensorMap outputs = run_layer(test_case.problem, kernel);
  const Profile open = open_profile();
  const Judgement judgement =
      judge_probe({.test_case = test_case, .outputs = outputs, .profile = open, .arch = "gfx90a"});
  EXPECT_EQ(judgement.status(), Status::Pass) << judgement.outcome.message();
}

TEST(VerdictRates, ABoundOverAQuarterWideIsNoPass) {
  const Case test_case = generate(parse_case_line("fp8_block experts=4 tokens=9 data=ties"));
  std::vector<float> out = to_floats(run_layer(test_case.problem, Profile()).at("out"));
  scale(out, 1.3F);
  const TensorMap outputs = with_out(test_case.problem, out);
  const Profile open = open_profile();
  const Judgement judgement =
      judge_bounded({.test_case = test_case, .outputs = outputs, .profile = open, .arch = "sm_90"});
  EXPECT_NE(judgement.status(), Status::Pass) << judgement.outcome.evidence().bound_width.value_or(0);
}

TEST(VerdictRates, QuantizersThatFloorTheLargestValueAreLegal) {
  const Case test_case = generate(parse_case_line("fp8_block experts=4 tokens=9 data=tiny"));
  for (const char* name : {"deepgemm", "deepgemm_ue8m0", "deepep"}) {
    const Profile kernel{.x_quant = name, .act_quant = name};
    EXPECT_EQ(check_legal(kernel, test_case.problem).objection, std::nullopt);
    const TensorMap outputs =
        with_out(test_case.problem, to_floats(run_layer(test_case.problem, kernel).at("out")));
    const Profile open = open_profile();
    const Judgement judgement =
        judge_bounded({.test_case = test_case, .outputs = outputs, .profile = open, .arch = "sm_90"});
    EXPECT_EQ(judgement.status(), Status::Pass) << name << ": " << judgement.outcome.message();
  }
}

TEST(VerdictRates, TheBoundCatchesMutants) {
  const std::vector<Mutant> faults = mutants();
  const std::vector<std::string> schemes = scheme_names();
  const int64_t first = setting("MOECHECK_SEED", 0);
  const int64_t cases = std::max(setting("MOECHECK_CASES", 0) / 100, std::ssize(schemes));
  std::vector<Judgement> judgements(cases * faults.size());
  parallel_for(std::ssize(judgements), [&](int64_t i) {
    const int64_t index = i / std::ssize(faults);
    const Case test_case = generate(parse_case_line(
        fmt::format("scheme={} experts=4 top_k=2 hidden=256 intermediate=128 tokens=16 limit=7 seed={}",
                    schemes[index % schemes.size()], first + index)));
    DrawnProfile kernel;
    for (int64_t seed = 100 * (first + index); kernel.arch != "cpu"; ++seed)
      kernel = draw_legal_profile(test_case.problem, seed, false);
    const TensorMap outputs =
        with_out(test_case.problem, faults[i % faults.size()].run(test_case.problem, kernel.profile));
    judgements[i] = judge_bounded(
        {.test_case = test_case, .outputs = outputs, .profile = kernel.declared, .arch = kernel.arch});
  });
  for (size_t fault = 0; fault < faults.size(); ++fault) {
    std::vector<std::string> missed;
    for (int64_t index = 0; index < cases; ++index) {
      if (judgements[index * faults.size() + fault].status() != Status::Fail)
        missed.push_back(schemes[index % schemes.size()]);
    }
    fmt::print("{:42} caught in {} of {} {}\n", faults[fault].name, cases - std::ssize(missed), cases,
               join(missed, " "));
    // A scheme may miss a fault on rare data, but never on all of its cases.
    for (const std::string& scheme : schemes)
      EXPECT_LE(std::ranges::count(missed, scheme), cases / std::ssize(schemes) / 10)
          << faults[fault].name << " in " << scheme;
  }
}

}  // namespace
}  // namespace moecheck
