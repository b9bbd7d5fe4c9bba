// Operands made for the corners of particular fast paths, which the drawn ones of gemm_test seldom reach.
// It needs only GoogleTest, so that ci/arm-test can run it too.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfenv>

#include "reference/core/parallel.h"
#include "reference/gemm/instruction_set.h"
#include "reference/gemm/vectorized.h"
#include "reference/tests/gemm_operands.h"

namespace moecheck {
namespace {

using testing::OperandMaker;
using testing::Texture;

template <typename Value>
Matrix matrix_of(const Format& format, int64_t rows, int64_t cols, const Value& value) {
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) values[i] = value(i / cols, i % cols);
  return {&format, rows, cols, encode_all(format, {rows, cols}, values)};
}

class FastPaths : public ::testing::Test {
 protected:
  void TearDown() override {
    set_thread_count(threads_);
    cap_instruction_set(instructions_);
  }

  // Holds every output that a fast path decides to the scalar twin's. Returns the largest share left
  // undecided.
  double undecided_share(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic = {}) const {
    std::vector<float> expected(a.rows * b.rows);
    multiply_scalar(a, b, arithmetic, kBf16, expected);
    int64_t most_left = 0;
    for (const InstructionSet cap :
         {InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512}) {
      if (cap > instructions_) break;
      cap_instruction_set(cap);
      std::vector<float> out(expected.size());
      multiply_vectorized(make_plan(a, b, arithmetic, kBf16), a, b, out);
      int64_t left = 0;
      int64_t wrong = 0;
      for (size_t i = 0; i < out.size(); ++i) {
        if (std::isnan(out[i])) {
          left += std::isnan(expected[i]) ? 0 : 1;
        } else {
          wrong += std::bit_cast<uint32_t>(out[i]) == std::bit_cast<uint32_t>(expected[i]) ? 0 : 1;
        }
      }
      EXPECT_EQ(wrong, 0) << arithmetic.unit << " with " << kInstructionSetNames.name(cap);
      most_left = std::max(most_left, left);
    }
    return static_cast<double>(most_left) / static_cast<double>(expected.size());
  }

 private:
  int threads_ = thread_count();
  InstructionSet instructions_ = instruction_set();
};

TEST_F(FastPaths, EveryUnitTakesEveryTexture) {
  for (const std::string& name : scheme_names()) {
    const Scheme scheme = find_scheme(name);
    if (scheme.dtype != &kBf16) continue;
    for (int texture = 0; texture < testing::kTextures; ++texture) {
      SCOPED_TRACE(name + " with texture " + std::to_string(texture));
      OperandMaker maker(texture, static_cast<Texture>(texture));
      const Matrix b = maker.make(scheme.weights, 35, 256);
      for (const int64_t rows : {3, 9}) undecided_share(maker.make(scheme.activations, rows, 256, true), b);
      const Matrix a = maker.make(scheme.activations, 3, 256, true);
      for (const MatrixUnit* unit : units_for(scheme))
        undecided_share(a, slice_rows(b, 0, 5), {std::string(unit->name), 0, Scaling::Block});
    }
  }
}

TEST_F(FastPaths, DecideNearlyAllExactSumsOfOrdinaryValues) {
  for (const std::string& name : scheme_names()) {
    const Scheme scheme = find_scheme(name);
    OperandMaker maker(2, Texture::Ordinary);
    const Matrix b = maker.make(scheme.weights, 70, 1024);
    for (const int64_t rows : {1, 3, 11})
      EXPECT_LT(undecided_share(maker.make(scheme.activations, rows, 1024), b), 0.02) << name << " " << rows;
  }
}

TEST_F(FastPaths, DecodeEveryCodeInEveryColumn) {
  for (const Format* format : {&kE4m3, &kE2m1}) {
    const int64_t codes = int64_t{1} << format->bits;
    // Each row has one code, which moves through the columns, and a 1 that keeps the sum from zero.
    const Matrix b = matrix_of(*format, codes * 33, 128, [&](int64_t n, int64_t k) {
      return k == n * 5 / 4 % 127 ? decode(*format, n % codes) : k == 127 ? 1.0F : 0.0F;
    });
    for (const int64_t rows : {1, 2, 5}) {
      const Matrix a = matrix_of(*format, rows, 128, [&](int64_t m, int64_t k) {
        return decode(*format, 1 + (m + k * 3) % (codes / 2 - 2));
      });
      EXPECT_LT(undecided_share(a, b), 0.02) << format->name;
    }
  }
}

// Equal values have the largest dot product for their norms, and a lone one is the largest value for its
// norm.
TEST_F(FastPaths, FixedPointSumsStayInsideTheirIntegers) {
  const auto value = [](int64_t row, int64_t k) {
    const int64_t equal = std::array{64, 1, 4, 63}[row % 4];
    const float size = std::ldexp(static_cast<float>(255 - row / 8 % 8 * 18), static_cast<int>(row / 4 % 2));
    return k % 64 < equal ? size : row % 3 == 0 ? 0 : 0x1.fep-6F;
  };
  const Matrix a = matrix_of(kBf16, 64, 128, value);
  EXPECT_LT(undecided_share(a, a), 0.05);
  EXPECT_LT(undecided_share(a, matrix_of(kBf16, 64, 128, [&](int64_t n, int64_t k) { return -value(n, k); })),
            0.05);
}

// Large values set each unit but meet zeros, so that the result is made of the others' lowest bits alone.
TEST_F(FastPaths, FixedPointMendsEveryBitBelowItsUnit) {
  const auto with_large_column = [](int64_t large) {
    return [large](int64_t row, int64_t k) {
      if (k % 64 < 2) return k % 64 == large ? 1.0F : 0.0F;
      const auto significand =
          static_cast<float>(129 + (row * 7 + k * 6) % 126) * (k % 3 == 0 ? -1.0F : 1.0F);
      return std::ldexp(significand, -8 - static_cast<int>(row % 32));
    };
  };
  const Matrix a = matrix_of(kBf16, 33, 150, with_large_column(0));
  EXPECT_LT(undecided_share(a, matrix_of(kBf16, 2, 150, with_large_column(1))), 0.6);
  EXPECT_LT(undecided_share(matrix_of(kBf16, 5, 150, with_large_column(1)), a), 0.6);
}

TEST_F(FastPaths, ExactTakesManyRowsOnManyThreads) {
  const Scheme scheme = find_scheme("fp8_block");
  OperandMaker maker(3, Texture::SomeTiny);
  const Matrix a = maker.make(scheme.activations, 141, 200);
  const Matrix b = maker.make(scheme.weights, 133, 200);
  for (const int threads : {1, 3}) {
    set_thread_count(threads);
    EXPECT_LT(undecided_share(a, b), 0.01);
  }
}

// Every product of two codes, under an alignment that a first product sets and a second cancels.
TEST_F(FastPaths, ShortSumsCutEveryProductTowardZero) {
  for (const Format* format : {&kE4m3, &kE5m2}) {
    for (const float large : {0x1p-3F, 4.0F, max_value(*format)}) {
      const auto rows = [&](int64_t count, float second) {
        return matrix_of(*format, count, 32, [&](int64_t row, int64_t k) {
          return k == 0 ? large : k == 1 ? second : k == 17 ? decode(*format, row) : 0.0F;
        });
      };
      EXPECT_LT(undecided_share(rows(128, large), rows(256, -large), {"sm90_wgmma_fp8", 0, Scaling::None}),
                0.5);
    }
  }
  EXPECT_EQ(std::fegetround(), FE_TONEAREST);
}

}  // namespace
}  // namespace moecheck
