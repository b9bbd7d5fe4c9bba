// The models of NVIDIA's approximate functions, against an H100 and against the exact functions.
#include "reference/functions/nvidia_functions.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <map>

#include "cases/files/safetensors.h"
#include "reference/formats/convert.h"
#include "reference/functions/expression.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

// As a profile would state them.
std::map<std::string, std::string> recorded_functions() {
  return {{"rcp", "rcp(x)"},
          {"rsqrt", "rsqrt(x)"},
          {"ex2", "ex2(x)"},
          {"tanh", "tanh_approx(x)"},
          {"ex2_subnormal", "ex2_subnormal(x)"},
          {"fast_expf", "fast_expf(x)"},
          {"expf", "expf(x)"},
          {"divide_approx", "divide_approx(x, b)"},
          {"divide_full", "divide_full(x, b)"},
          {"silu_cuda", "x / (1 + expf(-x))"},
          {"silu_torch", "x / (1 + expf(-x))"},
          {"silu_fast_math", "ftz(ftz(x) * rcp(1 + ex2(-x * log2e)))"},
          {"silu_intrinsics", "divide_approx(x, 1 + fast_expf(-x))"},
          {"silu_triton_divide", "divide_full(x, 1 + fast_expf(-x))"},
          {"silu_triton_sigmoid", "x * divide_full(1, 1 + fast_expf(-x))"}};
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
    std::vector<float> results(x.size());
    Expression::parse(functions.at(name), "x,b").evaluate({x, b}, results);
    for (size_t i = 0; i < x.size(); ++i) {
      const float result = results[i];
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
