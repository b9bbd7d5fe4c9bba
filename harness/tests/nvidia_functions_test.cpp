// The models of NVIDIA's approximate functions, against an H100 and against the exact functions.
#include "reference/functions/nvidia_functions.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <map>
#include <numbers>

#include "cases/files/safetensors.h"
#include "reference/formats/convert.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

using RecordedFunction = float (*)(float x, float b);

float silu_with_expf(float x, float /*b*/) { return x / (1 + nvidia::exp(-x)); }

float silu_under_fast_math(float x, float /*b*/) {
  const auto flushed = [](float value) {
    return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
  };
  return flushed(flushed(x) * nvidia::rcp(1 + nvidia::ex2(-x * std::numbers::log2e_v<float>)));
}

std::map<std::string, RecordedFunction> recorded_functions() {
  using nvidia::divide_approx, nvidia::divide_full, nvidia::fast_exp;
  return {{"rcp", [](float x, float) { return nvidia::rcp(x); }},
          {"rsqrt", [](float x, float) { return nvidia::rsqrt(x); }},
          {"ex2", [](float x, float) { return nvidia::ex2(x); }},
          {"tanh", [](float x, float) { return nvidia::tanh(x); }},
          {"ex2_subnormal", [](float x, float) { return nvidia::ex2_subnormal(x); }},
          {"fast_expf", [](float x, float) { return fast_exp(x); }},
          {"expf", [](float x, float) { return nvidia::exp(x); }},
          {"divide_approx", divide_approx},
          {"divide_full", divide_full},
          {"silu_cuda", silu_with_expf},
          {"silu_torch", silu_with_expf},
          {"silu_fast_math", silu_under_fast_math},
          {"silu_intrinsics", [](float x, float) { return divide_approx(x, 1 + fast_exp(-x)); }},
          {"silu_triton_divide", [](float x, float) { return divide_full(x, 1 + fast_exp(-x)); }},
          {"silu_triton_sigmoid", [](float x, float) { return x * divide_full(1, 1 + fast_exp(-x)); }}};
}

TEST(NvidiaFunctions, EqualAnH100sRecording) {
  const auto path = testing::vectors_dir().parent_path() / "approximations" / "h100.safetensors";
  if (!std::filesystem::exists(path)) GTEST_SKIP() << "no recording at " << path;
  TensorMap recording = read_safetensors(path).tensors;
  const std::vector<float> x = to_floats(recording.extract("x").mapped());
  const std::vector<float> b = to_floats(recording.extract("b").mapped());
  const auto functions = recorded_functions();
  ASSERT_EQ(recording.size(), functions.size());
  for (const auto& [name, tensor] : recording) {
    const std::vector<float> expected = to_floats(tensor);
    for (size_t i = 0; i < x.size(); ++i) {
      const float result = functions.at(name)(x[i], b[i]);
      if (std::isnan(result) && std::isnan(expected[i])) continue;
      ASSERT_EQ(std::bit_cast<uint32_t>(result), std::bit_cast<uint32_t>(expected[i]))
          << name << " of " << std::hexfloat << x[i] << " and " << b[i];
    }
  }
}

// This needs no recording, and reaches every segment of every table.
TEST(NvidiaFunctions, StayNearTheExactFunctions) {
  for (auto bits = std::bit_cast<uint32_t>(0x1p-10F); bits < std::bit_cast<uint32_t>(16.0F); bits += 4099) {
    const auto x = std::bit_cast<float>(bits);
    const double wide = x;
    ASSERT_NEAR(nvidia::rcp(-x) * -wide, 1, 0x1p-23) << x;
    ASSERT_NEAR(nvidia::rsqrt(x) * std::sqrt(wide), 1, 0x1p-22) << x;
    ASSERT_NEAR(nvidia::ex2(x) / std::exp2(wide), 1, 0x1p-22) << x;
    ASSERT_NEAR(nvidia::ex2(-x) / std::exp2(-wide), 1, 0x1p-22) << x;
    ASSERT_NEAR(nvidia::tanh(-x) / std::tanh(-wide), 1, 0x1p-15) << x;
  }
}

}  // namespace
}  // namespace moecheck
