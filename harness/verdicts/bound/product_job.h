// What WeightProducts hands to its vector loops, which are compiled once for each instruction set.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "harness/verdicts/float_rows.h"
#include "reference/formats/matrix.h"
#include "reference/gemm/vectorized.h"

namespace moecheck {

// Signs of so many rows share one float, as digits in this base. A chunk's sum of them is still exact.
inline constexpr int kSignsInFloat = 3;
inline constexpr float kSignBase = 256;
static_assert(2 * kChunkLength < kSignBase);

// The columns of a chunk outside which a row is zero.
struct NonzeroColumns {
  uint8_t first = kChunkLength;
  uint8_t end = 0;
};

struct ViewProduct {
  FloatRows a;  // no rows if it is all zeros
  View view;
  std::vector<NonzeroColumns> nonzero;  // [chunk][row of a]
  std::vector<float> units;             // of a's rows, for View::Square
  FloatRows result;
};

// One pass over a row's errors gives so many draws. It takes the errors by their pattern of signs, in the
// order of a Gray code, and keeps one running sum. From one pattern to the next only one draw's sign changes,
// so only that draw must take note of the sum.
inline constexpr int kDrawsInPass = 8;
inline constexpr int kSignPatterns = 1 << kDrawsInPass;
inline constexpr int64_t kColumnsInPass = 1024;  // their weights stay in the second-level cache

// Steps all have one length, as branches on a pattern's count of errors could not be predicted.
struct DrawStep {
  static constexpr int kErrors = 3;

  std::array<float, kErrors> sizes;
  std::array<uint16_t, kErrors> columns;  // counted from the pass's first
  uint8_t draw;                           // whose sign changes after this step
  int8_t sign;                            // that it has until then; 0 if the pattern goes on
};

struct DrawPass {
  int64_t row;
  int first_draw;
  std::vector<DrawStep> steps;
};

// A draw's sign in the pattern that has this place in the Gray code.
inline int8_t sign_at(unsigned place, int draw) {
  return (((place ^ (place >> 1)) >> draw) & 1) != 0 ? -1 : 1;
}

struct DrawProduct {
  int draw_count;
  std::vector<std::vector<DrawPass>> passes;  // for each kColumnsInPass columns
  FloatRows sums;
  FloatRows draws;
};

struct ProductJob {
  const Matrix& weights;
  const Format& dtype;
  std::deque<ViewProduct>& products;
  std::deque<DrawProduct>& draws;
};

namespace portable {
void run_products(const ProductJob& job);
}
namespace avx2 {
void run_products(const ProductJob& job);
}
namespace avx512 {
void run_products(const ProductJob& job);
}

}  // namespace moecheck
