#include "reference/gemm/gemm.h"

#include <gtest/gtest.h>
#include <mpfr.h>
#include <rapidcheck.h>

#include <algorithm>
#include <bit>

#include "reference/core/parallel.h"
#include "reference/gemm/exact_sum.h"
#include "reference/gemm/instruction_set.h"
#include "reference/gemm/unit_models.h"
#include "reference/gemm/vectorized.h"
#include "reference/tests/gemm_operands.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using testing::OperandMaker;
using testing::Texture;

std::vector<uint32_t> bits_of(const std::vector<float>& values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float value) { return std::bit_cast<uint32_t>(value); });
  return bits;
}

struct Gemm {
  Matrix a;
  Matrix b;
  GemmArithmetic arithmetic;
  const Format* dtype = &kBf16;

  std::vector<float> run(decltype(multiply) function) const {
    std::vector<float> out(a.rows * b.rows);
    function(a, b, arithmetic, *dtype, out);
    return out;
  }

  // The one output, on which both twins must agree.
  float value() const {
    EXPECT_EQ(bits_of(run(multiply)), bits_of(run(multiply_scalar)));
    return run(multiply).at(0);
  }
};

Matrix row_of(const Format& format, const std::vector<float>& values) {
  return {&format, 1, std::ssize(values), encode_all(format, {1, std::ssize(values)}, values)};
}

Matrix with_block_scales(Matrix matrix, const std::vector<float>& scales) {
  matrix.scale_format = &kF32;
  matrix.block_cols = matrix.cols / std::ssize(scales);
  matrix.block_scale = f32_tensor({1, std::ssize(scales)}, scales);
  return matrix;
}

// `count` values, zero but for these, which are spread evenly from the first on.
std::vector<float> spread(int count, const std::vector<float>& values) {
  std::vector<float> all(count);
  for (size_t i = 0; i < values.size(); ++i) all[i * count / values.size()] = values[i];
  return all;
}

// Restores the process-wide settings that tests change.
class GemmTest : public ::testing::Test {
 protected:
  void SetUp() override { set_thread_count(1); }
  void TearDown() override {
    set_thread_count(threads_);
    cap_instruction_set(instructions_);
  }

 private:
  int threads_ = thread_count();
  InstructionSet instructions_ = instruction_set();
};

int64_t draw(int64_t low, int64_t high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

// Every scheme, also with operands that only other callers bring: wide activations and e5m2.
std::vector<Scheme> all_schemes() {
  std::vector<Scheme> schemes;
  for (const std::string& name : scheme_names()) {
    schemes.push_back(find_scheme(name));
    if (name != "bf16" && name != "fp16") schemes.push_back(find_scheme(name, {.dtype = &kFp16}));
  }
  schemes.push_back(find_scheme("int4_a16", {.group_size = 48}));
  schemes.push_back(find_scheme("int4_a16", {.group_size = 6}));
  for (const bool fnuz : {false, true}) {
    schemes.push_back(find_scheme("fp8_block", {.fnuz = fnuz}));
    schemes.push_back(find_scheme("fp8_channel", {.fnuz = fnuz}));
    schemes.back().weights.element = fnuz ? &kE5m2Fnuz : &kE5m2;
  }
  for (const char* name : {"bf16", "fp8_block", "nvfp4"}) {
    schemes.push_back(find_scheme(name));
    schemes.back().activations = {&kF32};
  }
  schemes.push_back(schemes.back());
  schemes.back().weights = {&kF32};
  return schemes;
}

Gemm draw_operands(const Scheme& scheme, int64_t most_rows, int64_t most_columns) {
  const int64_t inner = std::array{draw(1, 200), 32 * draw(1, 9), 128 * draw(1, 2)}[draw(0, 2)];
  const int64_t texture = draw(0, testing::kTextures - 1);
  const int64_t b_texture = draw(0, 3) == 0 ? draw(0, testing::kTextures - 1) : texture;
  return {OperandMaker(draw(0, 1 << 30), static_cast<Texture>(texture))
              .make(scheme.activations, draw(1, most_rows), inner, true),
          OperandMaker(draw(0, 1 << 30), static_cast<Texture>(b_texture))
              .make(scheme.weights, draw(1, most_columns), inner),
          {},
          scheme.dtype};
}

Gemm draw_gemm(const MatrixUnit& unit, const std::vector<Scheme>& schemes, int64_t most_rows,
               int64_t most_columns) {
  const Scheme& scheme = schemes[draw(0, std::ssize(schemes) - 1)];
  GemmArithmetic arithmetic{std::string(unit.name), std::array{0, 0, 0, 16, 32, 128, 40, 7}[draw(0, 7)],
                            static_cast<Scaling>(draw(0, kScalingNames.names.size() - 1)),
                            std::max<int64_t>(1, draw(-4, 4)), draw(0, 1) == 1};
  if (!accepts(arithmetic, scheme)) arithmetic.interval = 0;
  if (!accepts(arithmetic, scheme)) arithmetic.scaling = Scaling::Block;
  if (unit.name == "exact" && draw(0, 1) == 0) arithmetic = {};
  Gemm gemm = draw_operands(scheme, most_rows, most_columns);
  gemm.arithmetic = arithmetic;
  return gemm;
}

std::vector<Scheme> schemes_for(const MatrixUnit& unit) {
  std::vector<Scheme> schemes = all_schemes();
  std::erase_if(schemes, [&](const Scheme& scheme) {
    return !accepts({std::string(unit.name), 0, Scaling::Block}, scheme);
  });
  return schemes;
}

void assert_equals_scalar_twin(const Gemm& gemm) {
  const std::vector<uint32_t> expected = bits_of(gemm.run(multiply_scalar));
  for (const InstructionSet cap : {InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512}) {
    cap_instruction_set(cap);
    RC_ASSERT(bits_of(gemm.run(multiply)) == expected);
  }
}

TEST_F(GemmTest, EveryUnitEqualsItsScalarTwinOnEveryInstructionSet) {
  for (const MatrixUnit& unit : matrix_units()) {
    const std::vector<Scheme> schemes = schemes_for(unit);
    ASSERT_FALSE(schemes.empty()) << unit.name;
    EXPECT_TRUE(rc::check(std::string(unit.name), [&] {
      for (int i = 0; i < (unit.name == "exact" ? 8 : 1); ++i) {
        assert_equals_scalar_twin(draw_gemm(unit, schemes, 19, 6));
        assert_equals_scalar_twin(draw_gemm(unit, schemes, 2, 70));
      }
    }));
  }
}

TEST_F(GemmTest, DeclaredUnitsEqualTheirScalarTwinsOnEveryInstructionSet) {
  const std::vector<Scheme> schemes = schemes_for(find_unit("truncated/L=1/F=1"));
  EXPECT_TRUE(rc::check([&] {
    for (int i = 0; i < 8; ++i) {
      MatrixUnit unit = find_unit("truncated/L=1/F=1");
      unit.step = static_cast<int>(draw(0, 7) == 0 ? draw(1, 128) : 1 << draw(0, 6));
      unit.aligned_bits =
          static_cast<int>(std::array<int64_t, 4>{13, 25, draw(1, 36), draw(20, 29)}[draw(0, 3)]);
      unit.result_bits = draw(0, 1) == 0 ? std::min(unit.aligned_bits, 23) : static_cast<int>(draw(1, 23));
      unit.exponent_floor = std::array{kNoExponentFloor, kNoExponentFloor, -133, -81, -20}[draw(0, 4)];
      unit.scale_group = draw(0, 3) == 0 ? 32 : 0;
      unit.term_rounding = static_cast<UnitRounding>(std::max<int64_t>(0, draw(-2, 2)));
      unit.result_rounding = static_cast<UnitRounding>(std::max<int64_t>(0, draw(-2, 2)));
      RC_LOG() << unit_text(unit) << '\n';
      assert_equals_scalar_twin(draw_gemm(find_unit(unit_text(unit)), schemes, 5, 20));
    }
  }));
}

TEST_F(GemmTest, ManyRowsAndThreadsGiveTheSameBits) {
  for (const char* unit : {"exact", "sm90_wgmma_fp8"}) {
    const Scheme scheme = find_scheme("fp8_block");
    OperandMaker maker(1, Texture::Special);
    const Gemm gemm{maker.make(scheme.activations, 270, 130),
                    maker.make(scheme.weights, 200, 130),
                    {unit, 0, Scaling::Block}};
    const std::vector<uint32_t> expected = bits_of(gemm.run(multiply_scalar));
    for (const int threads : {1, 2, 5}) {
      set_thread_count(threads);
      EXPECT_EQ(bits_of(gemm.run(multiply)), expected) << unit << " on " << threads;
    }
  }
}

// Otherwise the properties above could pass by comparing the scalar twin with itself.
TEST_F(GemmTest, FastPathsDoNearlyAllOrdinaryOutputs) {
  for (const std::string& name : scheme_names()) {
    const Scheme scheme = find_scheme(name, {.fnuz = name == "fp8_channel"});
    OperandMaker maker(2, Texture::Ordinary);
    const Matrix a = maker.make(scheme.activations, 5, 256);
    const Matrix b = maker.make(scheme.weights, 40, 256);
    std::vector<const MatrixUnit*> units = units_for(scheme);
    for (const char* text : {"truncated/L=1/F=16", "truncated/L=32/F=13", "truncated/L=64/F=29/round=even",
                             "truncated/L=8/F=24/align=down"}) {
      units.push_back(&find_unit(text));
    }
    for (const MatrixUnit* unit : units) {
      const GemmPlan plan = make_plan(a, b, {std::string(unit->name), 0, Scaling::Block}, *scheme.dtype);
      ASSERT_TRUE(vectorizable(plan, a, b));
      for (const InstructionSet cap :
           {InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512}) {
        cap_instruction_set(cap);
        std::vector<float> out(a.rows * b.rows);
        multiply_vectorized(plan, a, b, out);
        EXPECT_LE(std::ranges::count_if(out, [](float value) { return std::isnan(value); }), 2)
            << name << " on " << unit->name;
      }
    }
  }
}

class BigFloat {
 public:
  explicit BigFloat(double value) {
    mpfr_init2(value_, 2200);  // the whole range of doubles
    mpfr_set_d(value_, value, MPFR_RNDN);
  }
  ~BigFloat() { mpfr_clear(value_); }
  BigFloat(const BigFloat&) = delete;
  BigFloat& operator=(const BigFloat&) = delete;

  void multiply_by(double factor) { mpfr_mul_d(value_, value_, factor, MPFR_RNDN); }
  void add(const BigFloat& other) { mpfr_add(value_, value_, other.value_, MPFR_RNDN); }
  float rounded() const { return mpfr_nan_p(value_) ? kCanonicalNan : mpfr_get_flt(value_, MPFR_RNDN); }

 private:
  mpfr_t value_;
};

// The three factors of each value of a row.
std::vector<std::array<double, 3>> factors(const Matrix& matrix, int64_t row) {
  const std::vector<float> codes = decode_all(*matrix.format, matrix.codes[row]);
  const int64_t block_row = row / matrix.block_rows;
  std::vector<float> scales;
  if (matrix.block_scale) scales = decode_all(*matrix.scale_format, matrix.block_scale[block_row]);
  std::vector<std::array<double, 3>> result(matrix.cols);
  for (int64_t k = 0; k < matrix.cols; ++k) {
    const double zero = matrix.zero ? matrix.zero[block_row].values<uint8_t>()[k / matrix.block_cols] : 0;
    result[k] = {codes[k] - zero, scales.empty() ? 1 : scales[k / matrix.block_cols],
                 matrix.row_scale.empty() ? 1 : matrix.row_scale[row]};
  }
  return result;
}

void multiply_with_mpfr(const Matrix& a, const Matrix& b, const GemmArithmetic& /*arithmetic*/,
                        const Format& /*dtype*/, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    const auto left = factors(a, i / b.rows);
    const auto right = factors(b, i % b.rows);
    BigFloat sum(0);
    for (int64_t k = 0; k < a.cols; ++k) {
      BigFloat term(1);
      for (int j = 0; j < 3; ++j) term.multiply_by(left[k][j] * right[k][j]);
      sum.add(term);
    }
    out[i] = sum.rounded();
  }
}

TEST_F(GemmTest, ExactEqualsMpfr) {
  for (const Scheme& scheme : all_schemes()) {
    EXPECT_TRUE(rc::check(std::string(scheme.name), [&] {
      const Gemm gemm = draw_operands(scheme, 1, 3);
      const std::vector<uint32_t> expected = bits_of(gemm.run(multiply_with_mpfr));
      RC_ASSERT(bits_of(gemm.run(multiply)) == expected);
      RC_ASSERT(bits_of(gemm.run(multiply_scalar)) == expected);
    }));
  }
}

TEST_F(GemmTest, ExactSumEqualsMpfrWhenLargeTermsCancel) {
  EXPECT_TRUE(rc::check([] {
    ExactSum sum;
    BigFloat expected(0);
    const auto add = [&](double term) {
      sum.add(term);
      expected.add(BigFloat(term));
    };
    const double large = std::ldexp(draw(1, int64_t{1} << 52), static_cast<int>(draw(-1074, 970)));
    add(large);
    add(std::ldexp(draw(-(1 << 25), 1 << 25), static_cast<int>(draw(-180, 105))));
    add(std::ldexp(draw(-1, 1), static_cast<int>(draw(-1074, 0))));
    add(-large);
    RC_ASSERT(std::bit_cast<uint32_t>(sum.rounded()) == std::bit_cast<uint32_t>(expected.rounded()));
  }));
}

TEST_F(GemmTest, ExactBreaksTiesByBitsThatADoubleLoses) {
  const Matrix ones = row_of(kBf16, {1, 1, 1});
  EXPECT_EQ((Gemm{row_of(kBf16, {1, 0x1p-24F, 0}), ones}.value()), 1);
  EXPECT_EQ((Gemm{row_of(kBf16, {1, 0x1p-24F, 0x1p-100F}), ones}.value()), 1 + 0x1p-23F);
  EXPECT_EQ((Gemm{row_of(kBf16, {0x1p60F, 3, -0x1p60F}), ones}.value()), 3);
}

TEST_F(GemmTest, UnitsLoseWhatTheirAlgorithmsSay) {
  // 1 + 3 * 2^-25 - 2^-26, in one step.
  const Matrix a = row_of(kBf16, {1, 0x1.8p-24F, 0x1p-25F, -0x1p-26F});
  const Matrix b = row_of(kBf16, {1, 1, 1, 1});
  EXPECT_EQ((Gemm{a, b, {"sm90", 0, Scaling::None}}.value()), 1 + 0x1p-23F);
  EXPECT_EQ((Gemm{a, b, {"sm80", 0, Scaling::None}}.value()), 1);
  const Matrix fp8 = row_of(kE4m3, {16, 0.125F});
  EXPECT_EQ((Gemm{fp8, fp8, {"sm90_wgmma_fp8", 0, Scaling::None}}.value()), 256);
  EXPECT_EQ((Gemm{fp8, fp8, {"sm90_widened_fp8", 0, Scaling::None}}.value()), 256 + 0x1p-6F);
  const Matrix left = row_of(kF32, {-1, 1 + 0x1p-12F});
  const Matrix right = row_of(kF32, {1, 1 + 0x1p-12F});
  EXPECT_EQ((Gemm{left, right, {"f32_fma", 0, Scaling::None}}.value()), 0x1p-11F + 0x1p-24F);
  EXPECT_EQ((Gemm{left, right, {"f32_mul_add", 0, Scaling::None}}.value()), 0x1p-11F);
}

// MMA-Sim 2.1.1 gives the expected values of this test and the next.
TEST_F(GemmTest, Cdna3CutsAt32BitsAndAgainAt31OnceNormalized) {
  // The first step leaves 1. The second adds two products.
  const auto one_plus = [](float x, float y) {
    return Gemm{row_of(kBf16, {1, 0, 0, 0, 0, 0, 0, 0, x, y}),
                row_of(kBf16, std::vector<float>(10, 1)),
                {"cdna3", 0, Scaling::None}}
        .value();
  };
  // Below 1, a bit at 2^-32 survives both cuts, and breaks the tie. At 2^-33 it does not.
  EXPECT_EQ(one_plus(-0x1.8p-24F, 0x1p-32F), 1 - 0x1p-24F);
  EXPECT_EQ(one_plus(-0x1.8p-24F, 0x1p-33F), 1 - 0x1p-23F);
  // Above 1, the second cut drops it.
  EXPECT_EQ(one_plus(0x1p-24F, 0x1p-31F), 1 + 0x1p-23F);
  EXPECT_EQ(one_plus(0x1p-24F, 0x1p-32F), 1);
  EXPECT_TRUE(std::isnan(
      Gemm{row_of(kBf16, {INFINITY, 0x1p64F}), row_of(kBf16, {1, -0x1p64F}), {"cdna3", 0, Scaling::None}}
          .value()));
}

TEST_F(GemmTest, BlackwellAlignsAnE2m1HalfAsTheSubnormalThatItIs) {
  // The halves cancel, but set the alignment: to 2^9 as e2m1, and to 2^8 as e4m3.
  const Matrix a = row_of(kE5m2, {0x1p9F, -0x1p9F, 0x1p-16F});
  EXPECT_EQ((Gemm{a, row_of(kE2m1, {0.5, 0.5, 0.5}), {"sm100_fp8", 0, Scaling::None}}.value()), 0);
  EXPECT_EQ((Gemm{a, row_of(kE4m3, {0.5, 0.5, 0.5}), {"sm100_fp8", 0, Scaling::None}}.value()), 0x1p-17F);
}

TEST_F(GemmTest, AStepMayNeedMoreThanAnInt32) {
  const Matrix row = row_of(kFp16, std::vector<float>(32, 2 - 0x1p-10F));
  std::vector<float> values = decode_all(kFp16, row.codes);
  std::fill_n(values.begin() + 1, 15, 0.0F);
  values[0] = 0.5;
  // The first step leaves about 1, which is added to 16 products of about 4.
  EXPECT_NEAR((Gemm{row_of(kFp16, values), row, {"sm90", 0, Scaling::None}}.value()), 65, 0.1);
}

TEST_F(GemmTest, Int8WrapsOrSaturates) {
  const Matrix row = row_of(kInt8, std::vector<float>(1 << 17, -128));
  EXPECT_EQ((Gemm{row, row, {"int8", 0, Scaling::None}}.value()), -0x1p31F);
  EXPECT_EQ((Gemm{row, row, {"int8_sat", 0, Scaling::None}}.value()), 0x1p31F);
}

TEST_F(GemmTest, ScalingsFollowTheirFormulas) {
  const float sa = 0x1.1a2b3cp0F;
  const float sb = 0x1.7d8e9ap0F;
  Gemm gemm{with_block_scales(row_of(kE4m3, spread(64, {-22, 13})), {1, sa}),
            with_block_scales(row_of(kE4m3, spread(64, {1, 1})), {1, sb})};
  const auto under = [&](const char* unit, Scaling scaling) {
    gemm.arithmetic = {unit, 0, scaling};
    return gemm.value();
  };
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::Block), std::fma(13 * sa, sb, -22.0F));
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::BlockSwapped), std::fma(13 * sb, sa, -22.0F));
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::BlockProduct), std::fma(13.0F, sa * sb, -22.0F));
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::BlockUnfused), 13 * sa * sb - 22);
  EXPECT_EQ(under("sm90", Scaling::Dequantize), round_to(kBf16, 13 * sa) * round_to(kBf16, sb) - 22);

  gemm = {row_of(kE4m3, {13}), row_of(kE4m3, {1})};
  gemm.a.row_scale = {sa};
  gemm.b.row_scale = {sb};
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::Tensor), 13 * (sa * sb));
  EXPECT_EQ(under("sm90_wgmma_fp8", Scaling::Row), 13 * sb * sa);
}

TEST_F(GemmTest, IntervalsAndSplitsRoundBetweenTheirParts) {
  const Matrix a = row_of(kBf16, spread(64, {1, 0x1p-8F, 0x1p-8F, 0x1.8p-24F}));
  const Matrix b = row_of(kBf16, std::vector<float>(64, 1));
  EXPECT_EQ((Gemm{a, b, {"sm90", 0, Scaling::None}}.value()), 1 + 0x1p-7F);
  EXPECT_EQ((Gemm{a, b, {"sm90", 16, Scaling::None}}.value()), 1 + 0x1p-7F + 0x1p-23F);
  EXPECT_EQ((Gemm{a, b, {"sm90", 0, Scaling::None, 4}}.value()), 1 + 0x1p-7F + 0x1p-23F);
  EXPECT_EQ((Gemm{a, b, {"sm90", 0, Scaling::None, 4, true}}.value()), 1);
}

TEST_F(GemmTest, SpecialsPropagateAndEveryNanHasTheSameBits) {
  const Matrix a = row_of(kBf16, {INFINITY, 1});
  for (const MatrixUnit* unit : units_for(find_scheme("bf16"))) {
    const GemmArithmetic arithmetic{std::string(unit->name), 0, Scaling::None};
    EXPECT_EQ((Gemm{a, row_of(kBf16, {-1, 1}), arithmetic}.value()), -INFINITY) << unit->name;
    EXPECT_EQ(std::bit_cast<uint32_t>(Gemm{a, row_of(kBf16, {0, 1}), arithmetic}.value()), 0x7FFFFFFF)
        << unit->name;
  }
}

TEST_F(GemmTest, EmptySumsAreZero) {
  EXPECT_EQ((Gemm{row_of(kBf16, {}), row_of(kBf16, {}), {"sm90", 0, Scaling::None}}.value()), 0);
}

TEST_F(GemmTest, RefusesArithmeticThatCannotTakeTheOperands) {
  const Scheme fp8 = find_scheme("fp8_block");
  EXPECT_REFUSED(check_arithmetic({"sm91", 0, Scaling::Block}, fp8), "sm90");
  EXPECT_REFUSED(check_arithmetic({"int8", 0, Scaling::Block}, fp8), "takes int8, not e4m3fn");
  EXPECT_REFUSED(check_arithmetic({"sm90_wgmma_fp8", 0, Scaling::None}, fp8), "use scaling block");
  EXPECT_REFUSED(check_arithmetic({"sm90_wgmma_fp8", 96, Scaling::Block}, fp8), "use a divisor of 128");
  EXPECT_REFUSED(check_arithmetic({"sm90_wgmma_fp8", 0, Scaling::Dequantize}, fp8), "gives bf16");
  EXPECT_REFUSED(check_arithmetic({"sm90", 0, Scaling::Exact}, fp8), "needs unit exact");
  EXPECT_REFUSED(check_arithmetic({"exact", 128, Scaling::Exact}, fp8), "no interval");
  EXPECT_REFUSED(check_arithmetic({"sm90", -1, Scaling::Block}, fp8), "interval must be");
  EXPECT_REFUSED(check_arithmetic({"sm90", 0, Scaling::Block, 0}, fp8), "splits must be");
  EXPECT_REFUSED(check_arithmetic({"sm100_mxfp8", 48, Scaling::None}, find_scheme("mxfp8")), "groups of 32");
  EXPECT_REFUSED((Gemm{row_of(kBf16, {1}), row_of(kFp16, {1}), {"sm90", 0, Scaling::None}}.run(multiply)),
                 "cannot mix");
  EXPECT_REFUSED((Gemm{row_of(kBf16, {1}), row_of(kBf16, {1, 2})}.run(multiply)), "needs them equal");
}

}  // namespace
}  // namespace moecheck
