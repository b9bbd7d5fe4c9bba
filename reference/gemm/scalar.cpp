#include "reference/gemm/scalar.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/functions/nvidia_functions.h"
#include "reference/gemm/exact_sum.h"
#include "reference/gemm/unit_models.h"

namespace moecheck {
namespace {

bool has_nan(std::span<const float> values) {
  // No early exit, so that the loop vectorizes.
  int found = 0;
  for (const float value : values) found |= std::isnan(value) ? 1 : 0;
  return found != 0;
}

// Every unit and scaling then gives NaN, whatever the other row holds.
bool forces_nan(const ScalarRow& row) {
  return !row.values.empty() &&
         (std::isnan(row.row_scale) || has_nan(row.values) || has_nan(row.block_scales));
}

// The sum in doubles, if its error bound leaves one rounding to fp32. The bound is tighter than the fast
// path's.
std::optional<float> bounded_sum(const ScalarRow& a, const ScalarRow& b, const Piece& piece, bool scaled,
                                 double row_scales) {
  double sum = 0;
  double lost = 0;  // by the additions, each of which gives its error exactly
  double magnitudes = 0;
  bool exact = row_scales == 1;
  for (int64_t k = piece.begin; k < piece.end; ++k) {
    const double scales = scaled ? static_cast<double>(a.block_scales[k]) * b.block_scales[k] : 1;
    const double term = static_cast<double>(a.values[k]) * b.values[k] * scales;
    const double before = std::exchange(sum, sum + term);
    const double added = sum - before;
    const double error = (before - (sum - added)) + (term - added);
    lost += error;
    exact &= error == 0 && scales == 1;
    magnitudes += std::fabs(term);
  }
  if (exact) return static_cast<float>(sum);
  sum += lost;
  // One rounding of each term, three of the sum, and those of `lost` (Ogita, Rump and Oishi, 2005).
  const auto count = static_cast<double>(piece.end - piece.begin);
  const double error = magnitudes * std::fabs(row_scales) * (5 + count * count * 0x1p-52) * 0x1p-53;
  const auto low = static_cast<float>(sum * row_scales - error);
  const auto high = static_cast<float>(sum * row_scales + error);
  if (low == high && low != 0) return low;
  return std::nullopt;
}

float exact_piece(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b, const Piece& piece) {
  const bool scaled = !plan.scales_pieces();
  const double row_scales =
      plan.scaling == Scaling::Exact ? static_cast<double>(a.row_scale) * b.row_scale : 1;
  if (const auto quick = bounded_sum(a, b, piece, scaled, row_scales)) return *quick;
  ExactSum sum;
  for (int64_t k = piece.begin; k < piece.end; ++k) {
    sum.add_product(static_cast<double>(a.values[k]) * b.values[k],
                    scaled ? static_cast<double>(a.block_scales[k]) * b.block_scales[k] : 1, row_scales);
  }
  return sum.rounded();
}

ChainOperand chain_operand(const OperandPlan& operand, const ScalarRow& row, const Piece& piece) {
  const auto cut = [&](const std::vector<float>& all) {
    return std::span(all).subspan(piece.begin, piece.end - piece.begin);
  };
  return {operand.format, cut(row.values),
          operand.block_scales == BlockScales::InUnit ? row.scale_format : nullptr, cut(row.block_scales)};
}

float run_piece(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b, const Piece& piece,
                float start) {
  if (plan.unit->algorithm == UnitAlgorithm::Exact) return exact_piece(plan, a, b, piece);
  const ChainOperand left = chain_operand(plan.a, a, piece);
  const ChainOperand right = chain_operand(plan.b, b, piece);
  if (plan.unit->integer()) return static_cast<float>(run_integer_chain(*plan.unit, left, right, 0));
  return run_chain(*plan.unit, left, right, start);
}

float add_piece(Scaling scaling, float acc, float piece, float sa, float sb) {
  if (scaling == Scaling::Block) return std::fma(piece * sa, sb, acc);
  if (scaling == Scaling::BlockSwapped) return std::fma(piece * sb, sa, acc);
  if (scaling == Scaling::BlockProduct) return std::fma(piece, sa * sb, acc);
  if (scaling == Scaling::BlockUnfused) return acc + (piece * sa) * sb;
  if (scaling == Scaling::BlockRescaled) return acc + piece * (sa * sb);
  return acc + piece;
}

float apply_row_scales(Scaling scaling, float acc, float sa, float sb) {
  return scaling == Scaling::Row ? (acc * sb) * sa : acc * (sa * sb);
}

float sum_pieces(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b) {
  float total = 0;
  float acc = 0;
  float chain = 0;
  bool starts_part = true;
  for (const Piece& piece : plan.pieces) {
    const float sa = a.block_scales[piece.begin];
    const float sb = b.block_scales[piece.begin];
    if (plan.scaling == Scaling::BlockRescaled && !starts_part)
      chain = std::exchange(acc, 0.0F) * nvidia::rcp(sa * sb);
    starts_part = piece.ends_part;
    chain = run_piece(plan, a, b, piece, chain);
    if (plan.scaling == Scaling::Exact) return chain;
    if (piece.ends_chain) acc = add_piece(plan.scaling, acc, std::exchange(chain, 0.0F), sa, sb);
    if (!piece.ends_part) continue;
    const float part = apply_row_scales(plan.scaling, acc, a.row_scale, b.row_scale);
    if (plan.split_format == nullptr) return part;
    total = round_to(*plan.split_format, total + round_to(*plan.split_format, part));
    acc = 0;
  }
  return total;
}

// Computes the NaN outputs of these rows of a, which are few enough to keep decoded.
void compute_rows(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<const int64_t> rows,
                  std::span<float> out) {
  std::vector<std::optional<ScalarRow>> a_rows(rows.size());
  parallel_for(std::ssize(rows), [&](int64_t i) {
    a_rows[i] = read_row(a, plan.a, rows[i]);
    if (!forces_nan(*a_rows[i])) return;
    std::ranges::fill(out.subspan(rows[i] * b.rows, b.rows), kCanonicalNan);
    a_rows[i].reset();
  });
  constexpr int64_t kColumnsPerTask = 16;
  parallel_for(ceil_div(b.rows, kColumnsPerTask), [&](int64_t task) {
    for (int64_t n = task * kColumnsPerTask; n < std::min((task + 1) * kColumnsPerTask, b.rows); ++n) {
      std::optional<ScalarRow> b_row;
      for (size_t i = 0; i < rows.size(); ++i) {
        float& output = out[rows[i] * b.rows + n];
        if (!std::isnan(output) || !a_rows[i]) continue;
        if (!b_row) b_row = read_row(b, plan.b, n);
        const float result = sum_pieces(plan, *a_rows[i], *b_row);
        output = std::isnan(result) ? kCanonicalNan : result;
      }
    }
  });
}

}  // namespace

ScalarRow read_row(const Matrix& matrix, const OperandPlan& operand, int64_t row) {
  ScalarRow result{decode_all(*matrix.format, matrix.codes[row]), std::vector<float>(matrix.cols, 1),
                   matrix.scale_format, matrix.row_scale.empty() ? 1 : matrix.row_scale[row]};
  result.values.resize(matrix.cols);
  if (operand.block_scales != BlockScales::Absent) {
    const int64_t block_row = row / matrix.block_rows;
    const std::vector<float> scales = decode_all(*matrix.scale_format, matrix.block_scale[block_row]);
    const Tensor zeros = matrix.zero ? matrix.zero[block_row] : Tensor(DType::U8, {std::ssize(scales)});
    auto& scaled = operand.block_scales == BlockScales::InValues ? result.values : result.block_scales;
    for (int64_t block = 0; block < std::ssize(scales); ++block) {
      const float zero = zeros.values<uint8_t>()[block];
      const int64_t end = std::min((block + 1) * matrix.block_cols, matrix.cols);
      for (int64_t k = block * matrix.block_cols; k < end; ++k) {
        result.values[k] -= zero;
        scaled[k] *= scales[block];
      }
    }
  }
  if (operand.rounded) round_all(*operand.format, result.values);
  return result;
}

void compute_nan_outputs(const GemmPlan& plan, const Matrix& a, const Matrix& b, std::span<float> out) {
  constexpr size_t kRowsAtOnce = 64;
  std::vector<int64_t> rows;
  for (int64_t m = 0; m < a.rows; ++m) {
    if (has_nan(out.subspan(m * b.rows, b.rows))) rows.push_back(m);
    if (rows.size() == kRowsAtOnce || (m + 1 == a.rows && !rows.empty())) {
      compute_rows(plan, a, b, rows, out);
      rows.clear();
    }
  }
}

}  // namespace moecheck
