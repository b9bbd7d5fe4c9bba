#include "harness/verdicts/bound/weight_products.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "reference/core/parallel.h"
#include "reference/gemm/instruction_set.h"
#include "reference/tests/gemm_operands.h"

namespace moecheck {
namespace {

using testing::OperandMaker;
using testing::Texture;

constexpr std::array kAllViews{View::Value,     View::Square,        View::Sign,
                               View::Magnitude, View::RoundingError, View::Subnormal};
constexpr int kDraws = 11;

FloatRows rows_of(const Matrix& matrix) {
  FloatRows rows(matrix.rows, matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) dequantize_row(matrix, row, rows[row]);
  return rows;
}

uint32_t key_of(int64_t index) { return draw_key(1, static_cast<uint32_t>(index)); }

// One result for each view, and then the sums and the draws.
std::vector<FloatRows> all_products(const FloatRows& a, const Matrix& weights) {
  WeightProducts products(weights, kFp16);
  std::vector<const FloatRows*> results;
  results.reserve(kAllViews.size());
  for (const View view : kAllViews) results.push_back(&products.request(a, view));
  std::vector<uint32_t> keys(a.rows() * a.cols());
  for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = key_of(i);
  const DrawnErrors drawn = products.request_draws(a, keys, kDraws);
  products.run();
  std::vector<FloatRows> copies;
  copies.reserve(results.size() + 2);
  for (const FloatRows* result : results) copies.push_back(*result);
  copies.push_back(drawn.sums);
  copies.push_back(drawn.draws);
  return copies;
}

double product_of(View view, double a, float b) {
  switch (view) {
    case View::Value:
      break;
    case View::Square:
      return a * b * a * b;
    case View::Sign:
      return a * b == 0 ? 0 : std::copysign(1, a * b);
    case View::Magnitude:
      return a * std::fabs(b);
    case View::RoundingError:
      return a * (round_to(kFp16, b) - b);
    case View::Subnormal:
      return std::fabs(b) < 0x1p-14F ? a * b : 0;
  }
  return a * b;
}

template <typename Term>
void expect_sum(double found, int64_t count, const Term& term) {
  double sum = 0;
  double magnitudes = 0;
  for (int64_t k = 0; k < count; ++k) {
    sum += term(k);
    magnitudes += std::fabs(term(k));
  }
  EXPECT_NEAR(found, sum, 0x1p-18 * magnitudes);
}

TEST(WeightProducts, EqualPlainLoops) {
  const std::array schemes{find_scheme("bf16"), find_scheme("fp8_block"), find_scheme("nvfp4"),
                           find_scheme("int4_a16", {.group_size = 6})};
  for (const Scheme& scheme : schemes) {
    for (const auto& [texture, cols] :
         {std::pair(Texture::Ordinary, 1100), {Texture::Sparse, 70}, {Texture::Wide, 200}}) {
      const Matrix weights = OperandMaker(1, texture == Texture::Wide ? Texture::SomeTiny : texture)
                                 .make(scheme.weights, 9, cols);
      const FloatRows a = rows_of(OperandMaker(2, texture).make({&kF32}, 4, cols));
      const FloatRows b = rows_of(weights);
      const std::vector<FloatRows> found = all_products(a, weights);
      for (int64_t i = 0; i < a.rows() * b.rows(); ++i) {
        const int64_t m = i / b.rows();
        const int64_t n = i % b.rows();
        const float* left = a.data(m);
        const float* right = b.data(n);
        for (size_t v = 0; v < kAllViews.size(); ++v) {
          const double value = found[v][m][n];
          expect_sum(kAllViews[v] == View::Square ? value * value : value, cols,
                     [&](int64_t k) { return product_of(kAllViews[v], left[k], right[k]); });
        }
        expect_sum(found[kAllViews.size()][m][n], cols,
                   [&](int64_t k) { return double{std::fabs(left[k])} * right[k]; });
        for (int draw = 0; draw < kDraws; ++draw) {
          expect_sum(found.back()[m * kDraws + draw][n], cols, [&](int64_t k) {
            return ((key_of(m * a.cols() + k) >> draw & 1) != 0 ? -1.0 : 1.0) * left[k] * right[k];
          });
        }
      }
    }
  }
}

TEST(WeightProducts, GiveTheSameBitsOnEveryInstructionSetAndThreadCount) {
  const InstructionSet instructions = instruction_set();
  const int threads = thread_count();
  const Matrix weights = OperandMaker(3, Texture::SomeTiny).make(find_scheme("mxfp8").weights, 150, 1090);
  for (const Texture texture : {Texture::Ordinary, Texture::Sparse}) {
    const FloatRows a = rows_of(OperandMaker(4, texture).make({&kF32}, 8, weights.cols));
    std::vector<FloatRows> expected = all_products(a, weights);
    for (const InstructionSet cap : {InstructionSet::Portable, InstructionSet::Avx2, instructions}) {
      cap_instruction_set(cap);
      set_thread_count(1 + static_cast<int>(cap));
      std::vector<FloatRows> found = all_products(a, weights);
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_EQ(std::memcmp(found[i].data(0), expected[i].data(0), found[i].padded().size_bytes()), 0) << i;
    }
  }
  set_thread_count(threads);
}

TEST(WeightProducts, KeepNormsInRangeAndShowANanThatMeetsOnlyZeros) {
  std::vector<float> values(256);
  values[0] = 0x3p-100F;
  values[100] = 0x4p-100F;  // raises the row's unit
  values[255] = NAN;
  const Matrix weights = dense_matrix(f32_tensor({2, 128}, values));
  FloatRows a(1, 128);
  a[0][0] = a[0][100] = 0x1p90F;
  WeightProducts products(weights, kBf16);
  const FloatRows& norms = products.request(a, View::Square);
  const FloatRows& dots = products.request(a, View::Value);
  products.run();
  EXPECT_EQ(norms[0][0], 0x5p-10F);
  EXPECT_TRUE(std::isnan(dots[0][1]));
}

}  // namespace
}  // namespace moecheck
