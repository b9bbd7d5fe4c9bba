// What can be said of NVIDIA's approximate functions without a file of recordings.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <vector>

#include "reference/formats/format.h"
#include "reference/functions/nvidia_functions.h"

namespace moecheck {
namespace {

// Every sign and exponent: with both ends of every segment, and with scattered fractions.
std::vector<float> sweep() {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0U, 1U, 0xFFFFU}) values.push_back(std::bit_cast<float>(high << 16 | low));
  }
  for (uint32_t i = 1; i < 1 << 19; ++i) values.push_back(std::bit_cast<float>(i * 0x9E3779B1));
  return values;
}

void expect_twins(const char* name, float (*scalar)(float), void (*vectorized)(std::span<float>)) {
  const std::vector<float> inputs = sweep();
  std::vector<float> outputs = inputs;
  vectorized(outputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSERT_EQ(std::bit_cast<uint32_t>(outputs[i]), std::bit_cast<uint32_t>(scalar(inputs[i])))
        << name << " of " << std::hexfloat << inputs[i];
  }
}

TEST(NvidiaModels, VectorizedFunctionsEqualTheirScalarTwins) {
  expect_twins("rcp", nvidia::rcp, nvidia::rcp);
  expect_twins("rsqrt", nvidia::rsqrt, nvidia::rsqrt);
  expect_twins("ex2", nvidia::ex2, nvidia::ex2);
  expect_twins("tanh", nvidia::tanh, nvidia::tanh);
}

// Of the outputs for the 65,536 input codes that are multiples of `stride`. Every NaN counts alike.
uint64_t hash_of_outputs(float (*function)(float), const Format& format, uint32_t stride) {
  uint64_t hash = 0xCBF29CE484222325;
  for (uint32_t i = 0; i < 1 << 16; ++i) {
    const float output = function(decode(format, i * stride));
    hash = (hash ^ (std::isnan(output) ? ~0U : encode(format, output))) * 0x100000001B3;
    hash ^= hash >> 32;
  }
  return hash;
}

// The hashes in these two tests are of what an NVIDIA H200 returned, with nvcc 13.0.
TEST(NvidiaModels, SixteenBitFormsEqualAnH200OnEveryInput) {
  EXPECT_EQ(hash_of_outputs(nvidia::tanh_f16, kFp16, 1), 0x97B9A60F360C0ADF);
  EXPECT_EQ(hash_of_outputs(nvidia::tanh_bf16, kBf16, 1), 0x77174034621A4DE6);
  EXPECT_EQ(hash_of_outputs(nvidia::ex2_f16, kFp16, 1), 0xF90C65A5BE80891A);
  EXPECT_EQ(hash_of_outputs(nvidia::ex2_bf16, kBf16, 1), 0xDB81EE7F8A2619B1);
}

TEST(NvidiaModels, TanhfAndErffEqualAnH200OnScatteredInputs) {
  EXPECT_EQ(hash_of_outputs(nvidia::tanhf, kF32, 0x9E3779B1), 0x2E68E1B0AD8C34AB);
  EXPECT_EQ(hash_of_outputs(nvidia::erff, kF32, 0x9E3779B1), 0x73388AFD14C3F027);
}

// CUDA's manual promises two units in the last place for each.
TEST(NvidiaModels, TanhfAndErffAreWithinTwoUlps) {
  for (const float x : sweep()) {
    if (std::isnan(x)) {
      ASSERT_TRUE(std::isnan(nvidia::tanhf(x)) && std::isnan(nvidia::erff(x)));
      continue;
    }
    const double wide = x;
    ASSERT_NEAR(nvidia::tanhf(x), std::tanh(wide), 2 * ulp(kF32, std::tanh(wide))) << x;
    ASSERT_NEAR(nvidia::erff(x), std::erf(wide), 2 * ulp(kF32, std::erf(wide))) << x;
  }
}

}  // namespace
}  // namespace moecheck
