#include "reference/gemm/scalar.h"

#include <cmath>

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/gemm/exact_sum.h"
#include "reference/gemm/unit_models.h"

namespace moecheck {
namespace {

float exact_piece(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b, const Piece& piece) {
  const bool scaled = !plan.scales_pieces();
  const double row_scales =
      plan.scaling == Scaling::Exact ? static_cast<double>(a.row_scale) * b.row_scale : 1;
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

float run_piece(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b, const Piece& piece) {
  if (plan.unit->algorithm == UnitAlgorithm::Exact) return exact_piece(plan, a, b, piece);
  const ChainOperand left = chain_operand(plan.a, a, piece);
  const ChainOperand right = chain_operand(plan.b, b, piece);
  if (plan.unit->integer()) return static_cast<float>(run_integer_chain(*plan.unit, left, right, 0));
  return run_chain(*plan.unit, left, right, 0);
}

float add_piece(Scaling scaling, float acc, float piece, float sa, float sb) {
  if (scaling == Scaling::Block) return std::fma(piece * sa, sb, acc);
  if (scaling == Scaling::BlockProduct) return std::fma(piece, sa * sb, acc);
  if (scaling == Scaling::BlockUnfused) return acc + (piece * sa) * sb;
  return acc + piece;
}

float apply_row_scales(Scaling scaling, float acc, float sa, float sb) {
  return scaling == Scaling::Row ? (acc * sb) * sa : acc * (sa * sb);
}

float sum_pieces(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b) {
  float total = 0;
  float acc = 0;
  for (const Piece& piece : plan.pieces) {
    const float value = run_piece(plan, a, b, piece);
    if (plan.scaling == Scaling::Exact) return value;
    acc = add_piece(plan.scaling, acc, value, a.block_scales[piece.begin], b.block_scales[piece.begin]);
    if (!piece.ends_part) continue;
    const float part = apply_row_scales(plan.scaling, acc, a.row_scale, b.row_scale);
    if (plan.split_format == nullptr) return part;
    total = round_to(*plan.split_format, total + round_to(*plan.split_format, part));
    acc = 0;
  }
  return total;
}

}  // namespace

ScalarRow read_row(const Matrix& matrix, const OperandPlan& operand, int64_t row) {
  ScalarRow result{decode_all(*matrix.format, matrix.codes[row]), std::vector<float>(matrix.cols, 1),
                   matrix.scale_format, matrix.row_scale.empty() ? 1 : matrix.row_scale[row]};
  result.values.resize(matrix.cols);
  if (operand.block_scales == BlockScales::Absent) {
    if (operand.rounded) round_all(*operand.format, result.values);
    return result;
  }
  const int64_t block_row = row / matrix.block_rows;
  const std::vector<float> scales = decode_all(*matrix.scale_format, matrix.block_scale[block_row]);
  const Tensor zeros = matrix.zero ? matrix.zero[block_row] : Tensor(DType::U8, {std::ssize(scales)});
  for (int64_t k = 0; k < matrix.cols; ++k) {
    const int64_t block = k / matrix.block_cols;
    float& value = result.values[k];
    value -= static_cast<float>(zeros.values<uint8_t>()[block]);
    if (operand.block_scales == BlockScales::InValues) {
      value = round_to(*operand.format, static_cast<double>(value) * scales[block]);
    } else {
      result.block_scales[k] = scales[block];
    }
  }
  return result;
}

float scalar_output(const GemmPlan& plan, const ScalarRow& a, const ScalarRow& b) {
  const float result = sum_pieces(plan, a, b);
  return std::isnan(result) ? kCanonicalNan : result;
}

void multiply_scalar(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
                     std::span<float> out) {
  const GemmPlan plan = make_plan(a, b, arithmetic, dtype);
  check_output(a, b, out);
  if (out.empty()) return;
  std::vector<ScalarRow> a_rows(a.rows);
  parallel_for(a.rows, [&](int64_t m) { a_rows[m] = read_row(a, plan.a, m); });
  parallel_for(b.rows, [&](int64_t n) {
    const ScalarRow b_row = read_row(b, plan.b, n);
    for (int64_t m = 0; m < a.rows; ++m) out[m * b.rows + n] = scalar_output(plan, a_rows[m], b_row);
  });
}

}  // namespace moecheck
