#include "reference/gemm/vectorized.h"

#include <algorithm>

#include "reference/gemm/instruction_set.h"

namespace moecheck {
namespace {

// So many int8 products cannot reach the limits of int32.
constexpr int64_t kLongestUnsaturatedChain = (int64_t{1} << 17) - 1;
// Shorter pieces would leave most of each chunk empty.
constexpr int64_t kShortestMeanPiece = 4;

bool has_kernel(const MatrixUnit& unit) {
  if (unit.evidence != UnitEvidence::Declared) return true;
  return unit.algorithm == UnitAlgorithm::Truncated && kChunkLength % unit.step == 0 &&
         unit.aligned_bits <= kMostVectorAlignedBits && unit.exponent_floor <= kLowestVectorAlignment;
}

bool can_read(const GemmPlan& plan, const Matrix& matrix, const OperandPlan& operand) {
  if (!has_vector_decoder(matrix)) return false;
  int64_t alignment = matrix.format->packed() ? 2 : 1;
  if (operand.block_scales != BlockScales::Absent && matrix.block_cols < matrix.cols)
    alignment = kScaleLength;
  return std::ranges::all_of(plan.pieces, [&](const Piece& piece) { return piece.begin % alignment == 0; });
}

bool holds_small_integers(const Matrix& matrix, const OperandPlan& operand) {
  const FormatKind kind = matrix.format->kind;
  return !operand.rounded &&
         (kind == FormatKind::Integer || kind == FormatKind::Unsigned || matrix.format == &kE2m1);
}

std::vector<Chunk> cut_chunks(const GemmPlan& plan) {
  std::vector<Chunk> chunks;
  for (const Piece& piece : plan.pieces) {
    const bool starts_chain = chunks.empty() || chunks.back().ends_piece;
    for (int64_t begin = piece.begin; begin < piece.end; begin += kChunkLength) {
      const int64_t length = std::min<int64_t>(kChunkLength, piece.end - begin);
      const int64_t padded = round_up(length, std::max(kScaleLength, plan.unit->step));
      const bool last = begin + length == piece.end;
      chunks.push_back({begin, static_cast<int>(length), static_cast<int>(padded),
                        begin == piece.begin && starts_chain, last && piece.ends_chain,
                        last && piece.ends_part});
    }
  }
  return chunks;
}

}  // namespace

bool has_vector_decoder(const Matrix& matrix) {
  if (matrix.format->bits % 4 != 0 || matrix.format == &kE8m0) return false;
  return matrix.scale_format == nullptr || matrix.block_cols >= matrix.cols ||
         matrix.block_cols % kScaleLength == 0;
}

bool vectorizable(const GemmPlan& plan, const Matrix& a, const Matrix& b) {
  if (!has_kernel(*plan.unit)) return false;
  if (plan.pieces.empty() || (std::ssize(plan.pieces) - 1) * kShortestMeanPiece > a.cols) return false;
  if (plan.unit->algorithm == UnitAlgorithm::Saturating && a.cols > kLongestUnsaturatedChain) return false;
  return can_read(plan, a, plan.a) && can_read(plan, b, plan.b);
}

bool has_integer_operands(const VectorJob& job) {
  return holds_small_integers(job.a, job.plan.a) && holds_small_integers(job.b, job.plan.b);
}

void multiply_vectorized(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<float> out) {
  const VectorJob job{plan, a, b, cut_chunks(plan), out};
  [[maybe_unused]] const InstructionSet instructions = instruction_set();
#ifdef __x86_64__
  if (instructions == InstructionSet::Avx512) return avx512::multiply(job);
  if (instructions == InstructionSet::Avx2) return avx2::multiply(job);
#endif
  portable::multiply(job);
}

}  // namespace moecheck
