// The profile fields that state formulas, splits and orders of summation.
#include <gmock/gmock.h>

#include <bit>

#include "reference/functions/expression.h"
#include "reference/functions/nvidia_functions.h"
#include "reference/layer/combine.h"
#include "reference/layer/stream_k.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/input_quantizer.h"
#include "reference/tests/gemm_operands.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;

float value_of(std::string_view formula, float x = 0, float y = 0) {
  return Expression::parse(formula, "x,y")({x, y});
}

std::vector<uint32_t> bits_of(std::span<const float> values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float value) { return std::bit_cast<uint32_t>(value); });
  return bits;
}

TEST(Formulas, AreFp32InTheOrderThatTheyAreWritten) {
  EXPECT_EQ(value_of("1 + 2*3 - 8/4/2"), 6);
  EXPECT_EQ(value_of("x - -y*2", 1, 3), 7);
  EXPECT_EQ(value_of("x + 0x1p-24 + 0x1p-24", 1), 1);
  EXPECT_EQ(value_of("x + (0x1p-24 + 0x1p-24)", 1), 1 + 0x1p-23F);
  EXPECT_EQ(value_of("x*x - 1", 1 + 0x1p-12F), 0x1p-11F);
  EXPECT_EQ(value_of("fma(x, x, -1)", 1 + 0x1p-12F), 0x1p-11F + 0x1p-24F);
  EXPECT_EQ(value_of("bf16(1.003f) + min(x, y) * max(abs(x), 1e-1)", -2, 5), -3);
}

TEST(Formulas, GiveTheSameBitsForManyValuesAsForOne) {
  std::vector<float> x(1000);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = std::bit_cast<float>(static_cast<uint32_t>(0x3A000000 + i * 123457)) * (i % 2 == 0 ? 1.0F : -1.0F);
  const std::vector<float> y(x.rbegin(), x.rend());
  for (const char* text : {"x*rcp(1+ex2(-x*log2e))", "fma(x,tanh_approx(y),rsqrt(abs(x)))",
                           "x/(1+exp(-y))-divide_full(erff(x),y)"}) {
    const Expression& formula = Expression::parse(text, "x,y");
    std::vector<float> many(x.size());
    formula.evaluate({x, y}, many);
    for (size_t i = 0; i < x.size(); ++i) ASSERT_EQ(many[i], formula({x[i], y[i]})) << text << " at " << x[i];
  }
}

TEST(Formulas, AreRefusedWithTheCause) {
  const std::string deep = std::string(40, '(') + "x" + std::string(40, ')');
  for (const auto& [text, words] :
       std::map<std::string, std::string>{{"x +", "ends where"},
                                          {"x y", "an operator before 'y'"},
                                          {"z*2", "no variable 'z'; it may use x, y"},
                                          {"rpc(x)", "unknown function 'rpc'"},
                                          {"fma(x, y)", "the ',' of fma"},
                                          {"(x", "')'"},
                                          {"1e99", "a number of fp32"},
                                          {"", "ends where"},
                                          {deep, "nested"}}) {
    EXPECT_REFUSED((value_of(text)), words) << text;
  }
}

float activated(const std::string& formula, const Activation& activation, float g, float u) {
  float h = 0;
  activate(activation, {ActivationMath().with(activation.kind, formula)}, std::array{g, u}, {&h, 1});
  return h;
}

TEST(ActivationFormulas, GiveFOrElseH) {
  const Activation clamped{.alpha = 2, .beta = 1, .limit = 7};
  EXPECT_EQ(activated("g*a+alpha", clamped, 9, 3), (7 * 14 + 2) * 4);
  EXPECT_EQ(activated("g*100+u", clamped, 1, -9), 94);
  EXPECT_EQ(activated("g*100+up*10+beta", clamped, 1, -9), 31);
}

TEST(ActivationFormulas, BelongToOneKindOfActivation) {
  const Profile profile =
      profile_from_params({{"act_math", "g * rcp(1 + ex2(-a * log2e))"}, {"act_math.gelu", "g*0.5"}});
  EXPECT_EQ(profile.act_math.text(ActivationKind::SiluStep), "g*rcp(1+ex2(-a*log2e))");
  EXPECT_EQ(profile.act_math.text(ActivationKind::Gelu), "g*0.5");
  EXPECT_EQ(profile.act_math.text(ActivationKind::GeluTanh), "correct");
  EXPECT_EQ(profile_from_params(to_params(profile)), profile);
  EXPECT_REFUSED((profile_from_params({{"act_math", "sigmod"}})), "sigmoid");
}

TEST(QuantizerFormulas, GiveTheScaleAndTheMultiplier) {
  const Quantization target = find_scheme("int8").activations;
  const GroupScale scale =
      GroupQuantizer(target, "vllm_triton/scale=a*(1/M)/multiplier=M*rcp(a)/round=even").scale_for(3.3F);
  EXPECT_EQ(scale.stored, 3.3F * (1 / 127.0F));
  EXPECT_EQ(scale.operand, 127 * nvidia::rcp(3.3F));
  EXPECT_FALSE(scale.divides);
}

TEST(QuantizerGroups, MayBeFinerForHAlone) {
  std::vector<float> row(128, 1);
  row[64] = 4;
  const Matrix h =
      input_quantizer(find_scheme("fp8_block"), "vllm_group/group=64")(f32_tensor({1, 128}, row));
  EXPECT_THAT(to_floats(h.block_scale), ElementsAre(1 / 448.0F, 4 / 448.0F));
  EXPECT_REFUSED((profile_from_params({{"x_quant", "vllm_group/group=64"}})), "only act_quant");
}

GemmArithmetic gemm_of(const Params& fields) { return profile_from_params(fields).gemm1; }

// The dot product of `terms` with ones.
float sum_by(const GemmArithmetic& gemm, const std::vector<float>& terms) {
  const Shape shape{1, std::ssize(terms)};
  float sum = 0;
  multiply(dense_matrix(f32_tensor(shape, terms)),
           dense_matrix(f32_tensor(shape, std::vector<float>(terms.size(), 1))), gemm, kBf16, {&sum, 1});
  return sum;
}

TEST(Splits, SumTheirOwnTerms) {
  constexpr float kLarge = 0x1p30F;
  const std::vector<float> terms{kLarge, 1, -kLarge, 2, 4};
  EXPECT_EQ(sum_by(gemm_of({{"unit", "f32_fma"}}), terms), 6);
  EXPECT_EQ(sum_by(gemm_of({{"unit", "f32_fma"}, {"cuts", int64_t{2}}}), terms), 0);
  EXPECT_EQ(sum_by(gemm_of({{"unit", "f32_fma"}, {"splits", int64_t{2}}, {"interleave", int64_t{1}}}), terms),
            7);
  Params narrow{{"unit", "f32_fma"}, {"cuts", "1,2"}, {"narrow_splits", true}};
  EXPECT_EQ(sum_by(gemm_of(narrow), {256, 1, 1}), 256);
  narrow.set("split_order", "descending");
  EXPECT_EQ(sum_by(gemm_of(narrow), {256, 1, 1}), 258);
}

TEST(Splits, AndRescaledSumsEqualTheScalarTwin) {
  const Params fp8{{"unit", "sm90_wgmma_fp8"}, {"scaling", "block_product"}};
  const Params wide{{"unit", "sm90"}, {"scaling", "dequantize"}};
  const Params interleaved{{"splits", int64_t{3}}, {"interleave", int64_t{64}}};
  const Params uneven{{"cuts", "96,416"}, {"narrow_splits", true}, {"split_order", "descending"}};
  const std::vector<std::tuple<std::string, Params, Params>> trials{
      {"fp8_block", fp8, {{"scaling", "block_rescaled"}}},
      {"fp8_block", fp8, {{"scaling", "block_rescaled"}, {"splits", int64_t{2}}}},
      {"fp8_block", fp8, {{"scale_dtype", "layer"}}},
      {"fp8_block", fp8, interleaved},
      {"fp8_block", fp8, uneven},
      {"int4_a16", wide, interleaved},
      {"mxfp4_a16", wide, uneven},
      {"bf16", {{"unit", "f32_fma"}}, interleaved}};
  for (auto [name, fields, change] : trials) {
    fields.merge(change);
    const Profile profile = profile_from_params(fields);
    EXPECT_EQ(profile_from_params(to_params(profile)), profile);
    const Scheme scheme = find_scheme(name);
    for (int texture = 0; texture < testing::kTextures; ++texture) {
      testing::OperandMaker maker(texture, static_cast<testing::Texture>(texture));
      const Matrix a = maker.make(scheme.activations, 5, 640);
      const Matrix b = maker.make(scheme.weights, 140, 640, true);
      std::vector<float> fast(size_t{5} * 140);
      std::vector<float> twin(fast.size());
      multiply(a, b, profile.gemm1, kBf16, fast);
      multiply_scalar(a, b, profile.gemm1, kBf16, twin);
      ASSERT_EQ(bits_of(fast), bits_of(twin))
          << name << " " << change.entries().begin()->first << " " << texture;
    }
  }
}

TEST(Splits, ThatContradictEachOtherAreRefused) {
  EXPECT_REFUSED((gemm_of({{"cuts", "64,32"}})), "ascending");
  EXPECT_REFUSED((gemm_of({{"cuts", "64"}, {"splits", int64_t{3}}})), "make 2 parts");
  EXPECT_REFUSED((gemm_of({{"interleave", int64_t{64}}})), "need splits");
  EXPECT_REFUSED((gemm_of({{"stream_k", "m=8/n=64/k=64"}, {"splits", int64_t{3}}})), "needs blocks");
}

// Seven tiles of four steps on four blocks: one wave is whole, and each block takes three steps of the other
// three tiles.
TEST(StreamK, CutsOnlyTheTilesOfTheLastWave) {
  const StreamK schedule{.m = 2, .n = 16, .k = 32, .blocks = 4};
  const auto loads =
      std::make_shared<const std::map<int64_t, int64_t>>(std::map<int64_t, int64_t>{{0, 5}, {3, 7}});
  const ExpertRoutes routes{.id = 3, .tokens = {0, 1, 2, 3, 4}, .places = {1, 2, 3, 4, 6}, .loads = loads};
  std::vector<std::array<int64_t, 3>> found;
  for (const CutTile& tile : cut_tiles(schedule, routes, {.rows = 16, .cols = 128})) {
    for (const int64_t cut : tile.cuts) found.push_back({tile.first_row, tile.end_row, cut});
  }
  EXPECT_EQ(found, (std::vector<std::array<int64_t, 3>>{{1, 3, 96}, {3, 4, 64}, {4, 5, 32}}));
}

// With NaN for a slot that has no route.
float combined(const std::string& order, const std::vector<float>& values,
               const std::vector<float>& weights = {}) {
  std::vector<Term> terms;
  for (int64_t slot = 0; slot < std::ssize(values); ++slot) {
    if (!std::isnan(values[slot]))
      terms.push_back({{&values[slot], 1}, weights.empty() ? 1 : weights[slot], slot, slot});
  }
  float sum = 0;
  combine(profile_from_params({{"combine", order}, {"round", ""}}), kBf16, terms, nullptr, {&sum, 1});
  return sum;
}

TEST(FinalSum, KeepsItsOrder) {
  const std::vector<float> p{0x1.3p24F, 3.7F, -0x1.3p24F, 0.9F, 1.3F, -0x1.1p22F, 5.1F, 0x1.1p22F};
  EXPECT_EQ(combined("f32/lanes=4", p), (((p[0] + p[4]) + (p[1] + p[5])) + (p[2] + p[6])) + (p[3] + p[7]));
  EXPECT_EQ(combined("f32/run=4/lanes=4/merge=halves", p),
            ((p[0] + p[2]) + (p[1] + p[3])) + ((p[4] + p[6]) + (p[5] + p[7])));
  EXPECT_EQ(combined("f32/lanes=8/merge=pairs", p),
            ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7])));
  EXPECT_EQ(combined("f32/lanes=2", {p[0], NAN, p[2], p[3]}), p[3]);
  const float near_one = 1 + 0x1p-12F;
  EXPECT_EQ(combined("f32_fma/second_first=odd", {near_one, -1}, {near_one, 1}), 0x1p-11F);
  EXPECT_EQ(combined("f32_fma", {near_one, -1}, {near_one, 1}), 0x1p-11F);
  EXPECT_EQ(combined("f32_fma/second_first=all", {near_one, -1}, {near_one, 1}), 0x1p-11F + 0x1p-24F);
  EXPECT_REFUSED((combined("by_slot/lanes=2", p)), "only the sums f32 and f32_fma");
}

}  // namespace
}  // namespace moecheck
