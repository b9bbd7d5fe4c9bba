// A GemmArithmetic worked out for two operands. The scalar twin and every fast path follow the same plan.
#pragma once

#include <vector>

#include "reference/gemm/gemm.h"
#include "reference/gemm/matrix_unit.h"

namespace moecheck {

// Where an operand's block scales enter.
enum class BlockScales : uint8_t {
  Absent,
  InUnit,    // `exact` or a block-scaled unit gets them beside the values
  PerPiece,  // they multiply the result of each piece
  InValues   // (code - zero) * scale is rounded to the format that the unit sees
};

struct OperandPlan {
  const Format* format;  // as the unit sees it
  BlockScales block_scales = BlockScales::Absent;
  bool rounded = false;  // values are rounded to `format`; otherwise it holds them exactly
};

// The columns [begin, end) on the unit.
struct Piece {
  int64_t begin;
  int64_t end;
  bool ends_part;          // the last piece of a part of split-K
  bool ends_chain = true;  // else the next piece goes on from its result
};

struct GemmPlan {
  const MatrixUnit* unit;
  Scaling scaling;
  OperandPlan a;
  OperandPlan b;
  const Format* split_format = nullptr;  // what parts are added in; null: no split
  std::vector<Piece> pieces;

  bool scales_pieces() const {
    return scaling == Scaling::Block || scaling == Scaling::BlockSwapped ||
           scaling == Scaling::BlockProduct || scaling == Scaling::BlockUnfused ||
           scaling == Scaling::BlockRescaled;
  }
};

// Reads only the formats and sizes of a and b. Refuses arithmetic that cannot take them.
GemmPlan make_plan(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype);

// Refuses an output that is not [a.rows, b.rows].
void check_output(const Matrix& a, const Matrix& b, std::span<const float> out);

}  // namespace moecheck
