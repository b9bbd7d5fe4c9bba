// Formats, elementary functions and activations, against MPFR.
#include <gtest/gtest.h>
#include <mpfr.h>

#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <random>

#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/functions/activation.h"
#include "reference/functions/elementary.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

bool same_float(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

class Real {
 public:
  // Enough for a tie that only a term 2^-150 times smaller breaks; most values need far less.
  static inline mpfr_prec_t precision = 256;

  Real(double value) {
    mpfr_init2(value_, precision);
    mpfr_set_d(value_, value, MPFR_RNDN);
  }
  Real(const Real& other) : Real(0) { mpfr_set(value_, other.value_, MPFR_RNDN); }
  Real& operator=(const Real&) = delete;
  ~Real() { mpfr_clear(value_); }

  Real operator()(int (*function)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t)) const {
    Real result = 0;
    function(result.value_, value_, MPFR_RNDN);
    return result;
  }
  friend Real operator+(const Real& a, const Real& b) { return a.with(mpfr_add, b); }
  friend Real operator*(const Real& a, const Real& b) { return a.with(mpfr_mul, b); }
  friend Real operator/(const Real& a, const Real& b) { return a.with(mpfr_div, b); }
  float to_float() const { return mpfr_get_flt(value_, MPFR_RNDN); }
  double to_double() const { return mpfr_get_d(value_, MPFR_RNDN); }

 private:
  Real with(int (*function)(mpfr_ptr, mpfr_srcptr, mpfr_srcptr, mpfr_rnd_t), const Real& other) const {
    Real result = 0;
    function(result.value_, value_, other.value_, MPFR_RNDN);
    return result;
  }

  mpfr_t value_;
};

std::vector<float> all_values(const Format& format) {
  std::vector<float> values;
  for (uint32_t code = 0; code >> format.bits == 0; ++code) values.push_back(decode(format, code));
  return values;
}

// Every value of the format, each tie between neighbours, the floats beside that tie, and the specials.
std::vector<float> values_and_ties(const Format& format) {
  std::vector<float> values{kInfinity, -kInfinity, kNan, -kNan, 0.0F, -0.0F, 1e-45F, -1e-45F, 3e38F, -3e38F};
  for (const float value : all_values(format)) {
    const auto tie = static_cast<float>(value + std::copysign(ulp(format, value) / 2, value));
    values.insert(values.end(),
                  {value, tie, std::nextafter(tie, kInfinity), std::nextafter(tie, -kInfinity)});
  }
  return values;
}

// Rounds as if the format had no largest value.
double round_with_mpfr(const Format& format, float value) {
  const mpfr_exp_t usual = mpfr_get_emin();
  mpfr_t rounded;
  mpfr_init2(rounded, format.mantissa_bits + 1);
  mpfr_set_emin(format.min_exponent() - format.mantissa_bits + 1);
  mpfr_subnormalize(rounded, mpfr_set_d(rounded, value, MPFR_RNDN), MPFR_RNDN);
  const double result = mpfr_get_d(rounded, MPFR_RNDN);
  mpfr_set_emin(usual);
  mpfr_clear(rounded);
  return result;
}

std::vector<const Format*> narrow_formats() { return {all_formats().begin() + 1, all_formats().end()}; }

uint32_t code_at(const Format& format, const std::vector<uint16_t>& storage, size_t index) {
  if (format.bits == 16) return storage[index];
  const auto* bytes = reinterpret_cast<const uint8_t*>(storage.data());
  return format.packed() ? (bytes[index / 2] >> (index % 2 * 4)) & 15 : bytes[index];
}

TEST(Formats, HaveThePublishedRangesAndSpecials) {
  struct Facts {
    const Format* format;
    float largest;
    float code_one;
    int nans;
  };
  for (const Facts& facts : {Facts{&kBf16, 0x1.FEp127F, 0x1p-133F, 254},
                             {&kFp16, 65504, 0x1p-24F, 2046},
                             {&kE4m3, 448, 0x1p-9F, 2},
                             {&kE4m3Fnuz, 240, 0x1p-10F, 1},
                             {&kE5m2, 57344, 0x1p-16F, 6},
                             {&kE5m2Fnuz, 57344, 0x1p-17F, 1},
                             {&kE2m3, 7.5F, 0.125F, 0},
                             {&kE3m2, 28, 0.0625F, 0},
                             {&kE2m1, 6, 0.5F, 0},
                             {&kE8m0, 0x1p127F, 0x1p-126F, 1},
                             {&kInt8, 127, 1, 0},
                             {&kInt4, 7, 1, 0},
                             {&kUint4, 15, 1, 0}}) {
    SCOPED_TRACE(facts.format->name);
    EXPECT_EQ(max_value(*facts.format), facts.largest);
    EXPECT_EQ(decode(*facts.format, 1), facts.code_one);
    int nans = 0;
    for (const float value : all_values(*facts.format)) nans += std::isnan(value) ? 1 : 0;
    EXPECT_EQ(nans, facts.nans);
  }
}

TEST(Formats, EveryCodeEncodesBackToItself) {
  for (const Format* format : narrow_formats()) {
    uint32_t code = 0;
    for (const float value : all_values(*format)) {
      ASSERT_TRUE(std::isnan(value) || encode(*format, value) == code) << format->name << " code " << code;
      ++code;
    }
  }
}

TEST(Formats, RoundAsMpfrDoesAtEveryTie) {
  for (const Format* format : narrow_formats()) {
    if (format->kind != FormatKind::Float) continue;
    const double largest = max_value(*format);
    for (const float value : values_and_ties(*format)) {
      if (std::isnan(value)) continue;
      const double expected = std::fmin(std::fmax(round_with_mpfr(*format, value), -largest), largest);
      ASSERT_EQ(decode(*format, encode(*format, value, Overflow::Saturate)), expected)
          << format->name << " of " << value;
    }
  }
}

TEST(Formats, OverflowByTheirOwnRules) {
  EXPECT_EQ(round_to(kE4m3, 464), 448);
  EXPECT_TRUE(std::isnan(round_to(kE4m3, 465)));
  EXPECT_TRUE(std::isnan(round_to(kE4m3Fnuz, 248)));
  EXPECT_EQ(round_to(kFp16, -65520), -kInfinity);
  EXPECT_EQ(round_to(kE2m1, -kInfinity), -6);
  EXPECT_EQ(round_to(kE2m1, -kNan), 6);
  EXPECT_EQ(encode(kE4m3Fnuz, -0.0), 0U);
  EXPECT_EQ(round_to(kInt8, -300), -128);
}

TEST(Formats, RunsEqualTheScalarCodec) {
  for (const Format* format : narrow_formats()) {
    const std::vector<float> values = values_and_ties(*format);
    std::vector<uint16_t> storage(values.size());
    auto* bytes = reinterpret_cast<std::byte*>(storage.data());
    std::vector<float> decoded(values.size());
    for (const Rounding rounding :
         {Rounding::NearestEven, Rounding::NearestAway, Rounding::TowardZero, Rounding::AwayFromZero}) {
      if (format->bits == 16 && rounding != Rounding::NearestEven) continue;  // scalar already
      for (const Overflow overflow : {Overflow::Saturate, Overflow::InfinityOrNan}) {
        encode_run(*format, values, bytes, overflow, rounding);
        decode_run(*format, bytes, decoded);
        for (size_t i = 0; i < values.size(); ++i) {
          const uint32_t code = encode(*format, values[i], overflow, rounding);
          ASSERT_EQ(code_at(*format, storage, i), code) << format->name << " of " << values[i];
          ASSERT_TRUE(same_float(decoded[i], decode(*format, code))) << format->name << " code " << code;
        }
      }
    }
  }
}

TEST(Formats, FastRoundingEqualsTheScalarCodec) {
  for (const Format* format : narrow_formats()) {
    const std::vector<float> values = values_and_ties(*format);
    std::vector<float> rounded = values;
    round_all(*format, rounded);
    for (size_t i = 0; i < values.size(); ++i) {
      const float expected = decode(*format, encode(*format, values[i]));
      ASSERT_TRUE(same_float(rounded[i], expected) && same_float(round_to(*format, values[i]), expected))
          << format->name << " of " << values[i];
    }
  }
}

TEST(Formats, OddRowsArePackedEachOnItsOwn) {
  const std::vector<float> values{0.5F, 1, 1.5F, 2, 3, 4};
  EXPECT_EQ(encode_all(kE2m1, {2, 3}, values),
            Tensor::from_values<uint8_t>(DType::U8, {2, 2}, {0x21, 0x03, 0x54, 0x06}));
}

// Every finite bf16 and fp16 value, then fp32 samples of any size and of the sizes that layers have.
const std::vector<float>& function_inputs() {
  static const std::vector<float> inputs = [] {
    std::vector<float> values = all_values(kBf16);
    for (const float value : all_values(kFp16)) {
      if (round_to(kBf16, value) != value) values.push_back(value);
    }
    std::mt19937 random(1);
    for (uint32_t i = 0; i < 4000; ++i) {
      values.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
      values.push_back(
          std::ldexp(static_cast<float>(static_cast<int32_t>(random())), -24 - static_cast<int>(i % 8)));
      if (i < 50) values.push_back(std::bit_cast<float>(i));  // half of an odd subnormal is a tie
    }
    std::erase_if(values, [](float value) { return !std::isfinite(value); });
    return values;
  }();
  return inputs;
}

void expect_correctly_rounded(const std::vector<float>& results,
                              const std::function<Real(const Real&)>& formula) {
  const std::vector<float>& inputs = function_inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    Real::precision = 64;
    if (same_float(results[i], formula(inputs[i]).to_float())) continue;
    Real::precision = 256;
    const float expected = formula(inputs[i]).to_float();
    ASSERT_TRUE(same_float(results[i], expected))
        << std::hexfloat << "at " << inputs[i] << ": " << results[i] << ", not " << expected;
  }
  Real::precision = 256;
}

std::vector<float> evaluate(float (*function)(float)) {
  std::vector<float> results = function_inputs();
  for (float& value : results) value = function(value);
  return results;
}

std::vector<float> evaluate(ActivationKind kind, float alpha = 1, std::string_view math = "correct") {
  std::vector<float> results(function_inputs().size());
  activate({kind, false, alpha}, {ActivationMath().with(kind, math)}, function_inputs(), results);
  return results;
}

Real sigmoid(const Real& x) { return 1 / (1 + x(mpfr_neg)(mpfr_exp)); }

TEST(Elementary, ExpIsCorrectlyRounded) {
  std::vector<float> in_bulk(function_inputs().size());
  exact_exp(function_inputs(), in_bulk);
  EXPECT_TRUE(in_bulk == evaluate(exact_exp));
  expect_correctly_rounded(in_bulk, [](const Real& x) { return x(mpfr_exp); });
}

TEST(Elementary, TanhIsCorrectlyRounded) {
  expect_correctly_rounded(evaluate(exact_tanh), [](const Real& x) { return x(mpfr_tanh); });
}

TEST(Elementary, SigmoidIsCorrectlyRounded) { expect_correctly_rounded(evaluate(exact_sigmoid), sigmoid); }

TEST(Elementary, SqrtSoftplusIsCorrectlyRounded) {
  expect_correctly_rounded(evaluate(exact_sqrt_softplus), [](const Real& x) {
    return (x.to_float() > 1000 ? x : x(mpfr_exp)(mpfr_log1p))(mpfr_sqrt);  // MPFR's exp overflows too
  });
}

TEST(Elementary, DoublesAreWithinFourUlps) {
  const auto near = [](double value, const Real& exact) {
    return std::fabs(value - exact.to_double()) <= 0x1p-50 * std::fabs(exact.to_double());
  };
  for (int step = -1000; step <= 1000; ++step) {
    const double x = step * std::abs(step) * 7.07e-4;
    const double power = portable_exp(x);
    ASSERT_TRUE(near(power, Real(x)(mpfr_exp)) && near(portable_expm1(x), Real(x)(mpfr_expm1))) << x;
    ASSERT_TRUE(near(portable_log(power), Real(power)(mpfr_log)) &&
                near(portable_log1p(power), Real(power)(mpfr_log1p)))
        << x;
  }
}

TEST(Elementary, TakeInfinitiesAndNan) {
  EXPECT_EQ(exact_exp(-kInfinity), 0);
  EXPECT_EQ(exact_exp(kInfinity), kInfinity);
  EXPECT_EQ(exact_tanh(-kInfinity), -1);
  EXPECT_EQ(exact_sigmoid(kInfinity), 1);
  EXPECT_EQ(exact_sqrt_softplus(-kInfinity), 0);
  EXPECT_TRUE(std::isnan(exact_exp(kNan)) && std::isnan(exact_tanh(kNan)) &&
              std::isnan(exact_sigmoid(kNan)) && std::isnan(exact_sqrt_softplus(kNan)));
}

TEST(Activations, SiluIsCorrectlyRounded) {
  for (const float alpha : {1.0F, 1.702F}) {
    expect_correctly_rounded(evaluate(ActivationKind::Silu, alpha),
                             [alpha](const Real& g) { return g * sigmoid(g * alpha); });
  }
}

TEST(Activations, GeluIsCorrectlyRounded) {
  expect_correctly_rounded(evaluate(ActivationKind::Gelu), [](const Real& g) {
    if (g.to_float() < -16) return Real(-0.0);  // far below fp32, and slow in MPFR
    return g * 0.5 * (g(mpfr_neg) / Real(2)(mpfr_sqrt))(mpfr_erfc);
  });
}

TEST(Activations, TanhGeluIsCorrectlyRounded) {
  const Real factor = (2 / Real(-1)(mpfr_acos))(mpfr_sqrt);
  const Real cubic = Real(44715) / 1e6;
  expect_correctly_rounded(evaluate(ActivationKind::GeluTanh),
                           [&](const Real& g) { return g * sigmoid(2 * factor * (g + cubic * g * g * g)); });
}

TEST(Activations, SituIsCorrectlyRounded) {
  expect_correctly_rounded(evaluate(ActivationKind::Situ, 25),
                           [](const Real& g) { return 25 * (g / 25)(mpfr_tanh)*sigmoid(g); });
}

TEST(Activations, SiluFormsTakeTheirFp32Steps) {
  const std::vector<float> divide = evaluate(ActivationKind::Silu, 1.702F, "divide");
  const std::vector<float> product = evaluate(ActivationKind::Silu, 1.702F, "sigmoid");
  const std::vector<float> by_tanh = evaluate(ActivationKind::Silu, 1.702F, "tanh");
  for (size_t i = 0; i < divide.size(); ++i) {
    const float g = function_inputs()[i];
    const float a = 1.702F * g;
    ASSERT_TRUE(same_float(divide[i], g / (1 + exact_exp(-a))) &&
                same_float(product[i], g * (1 / (1 + exact_exp(-a)))) &&
                same_float(by_tanh[i], g * (0.5F * exact_tanh(0.5F * a) + 0.5F)))
        << g;
  }
}

float gated(const Activation& activation, float g, float u, const ActivationArithmetic& arithmetic = {}) {
  float h = 0;
  activate(activation, arithmetic, std::vector{g, u}, {&h, 1});
  return h;
}

TEST(Activations, LimitsCapTheGateAboveAndClampUp) {
  const Activation silu{ActivationKind::Silu, true, 1, 1, 2};
  EXPECT_EQ(gated(silu, 5, -5), -exact_silu(2));
  EXPECT_EQ(gated(silu, -5, 5), 3 * exact_silu(-5));
  EXPECT_TRUE(std::isnan(gated(silu, kNan, 1)));
  EXPECT_EQ(gated({ActivationKind::SiluStep, true, 1, 0, 2}, 5, 5), 4);
  EXPECT_EQ(gated({ActivationKind::Relu2}, 3, 2), 18);
  EXPECT_EQ(gated({ActivationKind::Relu}, -3, 2), 0);
}

TEST(Activations, RoundWhereTheProfileSays) {
  const Activation activation{ActivationKind::Silu, true, 1.702F, 1};
  const auto d = [](float value) { return round_to(kBf16, value); };
  EXPECT_EQ(gated(activation, 0.7F, 0.3F, {.round_function = true}),
            d(exact_silu(0.7F, 1.702F)) * (0.3F + 1));
  EXPECT_EQ(gated(activation, 0.7F, 0.3F, {.round_steps = true}),
            0.7F * d(exact_sigmoid(d(1.702F * 0.7F))) * d(0.3F + 1));
}

TEST(Activations, FactorsInDoubleAgreeWithFp32) {
  for (const std::string_view name : kActivationNames.names) {
    const Activation activation{kActivationNames.parse(name), true, 1.5F, 2, 3};
    for (const float g : {-4.0F, -0.3F, 0.8F, 6.0F}) {
      const double h = gate_factor(activation, g) * up_factor(activation, -g);
      EXPECT_NEAR(gated(activation, g, -g), h, 0x1p-22 * std::fabs(h)) << name << " at " << g;
    }
  }
}

TEST(Activations, ParametersAreReadBackAndChecked) {
  const Activation activation{ActivationKind::Situ, true, 4, 25, 7};
  EXPECT_EQ(activation_from_params(to_params(activation)), activation);
  EXPECT_REFUSED(activation_from_params({{"activation", std::string("swish")}}), "silu");
  EXPECT_REFUSED(activation_from_params({{"limit", 0.0}}), "leave it out");
  EXPECT_REFUSED(activation_from_params({{"activation", std::string("situ")}, {"alpha", 0.0}}), "divides");
}

}  // namespace
}  // namespace moecheck
