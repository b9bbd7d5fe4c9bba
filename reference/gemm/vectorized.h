// The fast paths. One source, in simd/, is compiled once for each instruction set.
//
// They put one output column in each lane. An output that they cannot vouch for (specials, extreme exponents,
// a rounding too close to call) is left as NaN, and the scalar twin then computes it.
#pragma once

#include <span>
#include <vector>

#include "reference/gemm/plan.h"

namespace moecheck {

inline constexpr int kChunkLength = 64;  // a multiple of the step of every unit that they take
inline constexpr int kScaleLength = 16;  // a divisor of every scale block that the fast paths take
// Limits on declared units: an aligned product must fit int32, and no alignment that the kernels vouch for
// may lie below the unit's floor.
inline constexpr int kMostVectorAlignedBits = 29;
inline constexpr int kLowestVectorAlignment = -81;

// Up to kChunkLength columns of one piece.
struct Chunk {
  int64_t begin;
  int length;
  int padded;  // with the zeros that fill the last step, and a multiple of kScaleLength
  bool starts_piece;
  bool ends_piece;
  bool ends_part;
};

struct VectorJob {
  const GemmPlan& plan;
  const Matrix& a;
  const Matrix& b;
  std::vector<Chunk> chunks;
  std::span<float> out;
};

// Whether they can read this matrix, in chunks that start at multiples of kScaleLength.
bool has_vector_decoder(const Matrix& matrix);
// Whether the fast paths take this GEMM.
bool vectorizable(const GemmPlan& plan, const Matrix& a, const Matrix& b);
// Whether both operands hold small multiples of one half, so that integer dot products are exact.
bool has_integer_operands(const VectorJob& job);

namespace portable {
void multiply(const VectorJob& job);
}
namespace avx2 {
void multiply(const VectorJob& job);
}
namespace avx512 {
void multiply(const VectorJob& job);
}

// multiply() without its last step: NaN marks what is left for the scalar twin.
void multiply_vectorized(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<float> out);

}  // namespace moecheck
