#include "reference/gemm/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "reference/core/error.h"

namespace moecheck {
namespace {

bool blocked(const Matrix& matrix) { return matrix.scale_format != nullptr && matrix.block_cols > 0; }
bool sixteen_bit(const MatrixUnit& unit) {
  return !unit.software() && (unit.takes(kBf16) || unit.takes(kFp16));
}

// The format in which a unit takes these codes without widening them to 16 bits, or null.
const Format* narrow_format(const MatrixUnit& unit, const Format& format) {
  if (format.bits >= 16) return nullptr;
  if (unit.takes(format)) return &format;
  // A 4-bit integer less its zero point is exact in either kind of FP8, and in INT8.
  if (&format == &kUint4 && unit.takes(kInt8)) return &kInt8;
  if (!format.packed()) return nullptr;
  return unit.takes(kE4m3) ? &kE4m3 : unit.takes(kE4m3Fnuz) ? &kE4m3Fnuz : nullptr;
}

// A declared unit may take both FP8 and 16-bit operands. It widens them unless both sides can stay narrow.
bool runs_in_sixteen_bits(const GemmPlan& plan, const Matrix& a, const Matrix& b) {
  const auto stays_narrow = [&](const Matrix& side) {
    return narrow_format(*plan.unit, *side.format) != nullptr &&
           !(blocked(side) && plan.scaling == Scaling::Dequantize);
  };
  return sixteen_bit(*plan.unit) && !(stays_narrow(a) && stays_narrow(b));
}

bool takes_scales_of(const MatrixUnit& unit, const Matrix& matrix) {
  if (unit.scale_group == 0 || matrix.block_cols % unit.scale_group != 0) return false;
  return matrix.scale_format == &kE8m0 ||
         (matrix.scale_format == &kE4m3 && unit.algorithm == UnitAlgorithm::Grouped);
}

BlockScales place_block_scales(const GemmPlan& plan, const Matrix& matrix) {
  const MatrixUnit& unit = *plan.unit;
  if (!blocked(matrix)) return BlockScales::Absent;
  if (plan.scales_pieces()) return BlockScales::PerPiece;
  if (plan.scaling == Scaling::Dequantize) return BlockScales::InValues;
  if (unit.algorithm == UnitAlgorithm::Exact || takes_scales_of(unit, matrix)) return BlockScales::InUnit;
  if (unit.software()) return BlockScales::InValues;
  refuse("matrix unit {} does not take {} scales per {}; use scaling block, block_swapped, block_product{}",
         unit.name, matrix.scale_format->name, matrix.block_cols,
         sixteen_bit(unit) ? ", block_unfused or dequantize" : " or block_unfused");
}

// `wide` is the 16-bit format of this GEMM.
OperandPlan plan_operand(const GemmPlan& plan, const Matrix& matrix, const Format& wide, bool widened) {
  const MatrixUnit& unit = *plan.unit;
  OperandPlan operand{matrix.format};
  if (widened && matrix.format->bits != 16) {
    operand.format = &wide;
    operand.rounded = matrix.format == &kF32;
  } else if (const Format* narrow = narrow_format(unit, *matrix.format)) {
    operand.format = narrow;
  }
  if (!unit.takes(*operand.format)) {
    refuse("matrix unit {} takes {}, not {}", unit.name, describe_inputs(unit), operand.format->name);
  }
  if (unit.widens()) operand.format = &kFp16;
  operand.block_scales = place_block_scales(plan, matrix);
  if (operand.block_scales == BlockScales::InValues) {
    operand.format = plan.scaling == Scaling::Dequantize ? &wide : &kF32;
    operand.rounded = true;
    if (!unit.takes(*operand.format)) {
      refuse("scaling dequantize gives {}, but matrix unit {} takes {}; use scaling block", wide.name,
             unit.name, describe_inputs(unit));
    }
  }
  return operand;
}

void check_fields(const GemmArithmetic& arithmetic, const MatrixUnit& unit) {
  if (arithmetic.interval < 0) refuse("interval must be 0 or more, not {}", arithmetic.interval);
  if (arithmetic.splits < 1) refuse("splits must be 1 or more, not {}", arithmetic.splits);
  if (arithmetic.scaling == Scaling::BlockRescaled && unit.algorithm != UnitAlgorithm::Truncated)
    refuse("scaling block_rescaled needs a truncating matrix unit, such as sm90_wgmma_fp8, not {}",
           unit.name);
  if (arithmetic.interleave % unit.step != 0)
    refuse("interleave must be a multiple of the {} products of matrix unit {}, not {}", unit.step, unit.name,
           arithmetic.interleave);
  if (arithmetic.interleave != 0 &&
      (unit.algorithm == UnitAlgorithm::Exact || unit.integer() || unit.scale_group != 0))
    refuse("matrix unit {} takes no interleaved splits", unit.name);
  if (arithmetic.scaling != Scaling::Exact) return;
  if (unit.algorithm != UnitAlgorithm::Exact) {
    refuse("scaling exact needs unit exact; for unit {} choose another, such as none or block", unit.name);
  }
  if (arithmetic.interval != 0 || arithmetic.splits != 1) {
    refuse("scaling exact rounds once, so it has no interval and no splits; use scaling none or block");
  }
}

// The columns that share both block scales, where those multiply pieces; else 0.
int64_t scaled_block(const GemmPlan& plan, const Matrix& a, const Matrix& b) {
  int64_t block = 0;
  for (const Matrix* side : {&a, &b}) {
    if (plan.scales_pieces() && blocked(*side)) block = std::gcd(block, side->block_cols);
  }
  return block;
}

int64_t piece_length(const GemmPlan& plan, const Matrix& a, const Matrix& b, int64_t interval) {
  const int64_t block = scaled_block(plan, a, b);
  if (interval == 0) return block != 0 ? block : a.cols;
  if (block != 0 && block < a.cols && block % interval != 0) {
    refuse("an interval of {} crosses the scale blocks of {}; use a divisor of {}", interval, block, block);
  }
  const bool unit_scales =
      plan.a.block_scales == BlockScales::InUnit || plan.b.block_scales == BlockScales::InUnit;
  const int group = plan.unit->scale_group;
  if (unit_scales && group != 0 && interval < a.cols && interval % group != 0) {
    refuse("matrix unit {} scales groups of {}; use an interval that is a multiple of it, not {}",
           plan.unit->name, group, interval);
  }
  return std::min(interval, a.cols);
}

// Parts are as equal as whole steps and whole scale blocks allow.
int64_t part_length(const GemmPlan& plan, const Matrix& a, const Matrix& b, int64_t splits) {
  int64_t granule = plan.unit->step;
  for (const Matrix* side : {&a, &b}) {
    if (blocked(*side)) granule = std::lcm(granule, std::min(side->block_cols, a.cols));
  }
  return round_up(ceil_div(a.cols, std::min(splits, a.cols)), granule);
}

// Runs of columns, as [begin, end).
using Part = std::vector<std::pair<int64_t, int64_t>>;

std::vector<Part> cut_parts(const GemmPlan& plan, const Matrix& a, const Matrix& b,
                            const GemmArithmetic& arithmetic) {
  std::vector<Part> parts;
  if (!arithmetic.cuts.empty()) {
    int64_t begin = 0;
    for (const int64_t cut : arithmetic.cuts) {
      if (cut < a.cols) parts.push_back({{std::exchange(begin, cut), cut}});
    }
    parts.push_back({{begin, a.cols}});
    return parts;
  }
  const int64_t run =
      arithmetic.interleave != 0 ? arithmetic.interleave : part_length(plan, a, b, arithmetic.splits);
  parts.resize(std::min(arithmetic.splits, ceil_div(a.cols, run)));
  for (int64_t begin = 0; begin < a.cols; begin += run)
    parts[begin / run % parts.size()].emplace_back(begin, std::min(begin + run, a.cols));
  return parts;
}

// A piece that is scaled ends with its scale block, wherever its part began. Unless sums are `promoted`, a
// part is one chain.
void add_pieces(GemmPlan& plan, const Part& part, int64_t length, int64_t block, bool promoted) {
  for (const auto& [first, last] : part) {
    for (int64_t begin = first; begin < last; begin = plan.pieces.back().end) {
      const int64_t block_end = block != 0 ? round_up(begin + 1, block) : last;
      plan.pieces.push_back({begin, std::min({begin + length, last, block_end}), false, promoted});
    }
  }
  plan.pieces.back().ends_part = plan.pieces.back().ends_chain = true;
}

// A matrix without data, wider than its scale blocks.
Matrix outline(const Quantization& quantization) {
  Matrix matrix{quantization.element};
  matrix.cols = 128;
  if (quantization.blocked()) {
    matrix.scale_format = quantization.scale;
    matrix.block_cols = quantization.block_cols;
    matrix.cols = 2 * std::max(matrix.cols, quantization.block_cols);
  }
  return matrix;
}

}  // namespace

GemmPlan make_plan(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype) {
  if (a.cols != b.cols) refuse("a has {} columns and b has {}; a GEMM needs them equal", a.cols, b.cols);
  GemmPlan plan{&find_unit(arithmetic.unit), arithmetic.scaling};
  check_fields(arithmetic, *plan.unit);
  const Format& wide = a.format->bits == 16 ? *a.format : b.format->bits == 16 ? *b.format : dtype;
  const bool widened = runs_in_sixteen_bits(plan, a, b);
  plan.a = plan_operand(plan, a, wide, widened);
  plan.b = plan_operand(plan, b, wide, widened);
  if (widened && plan.a.format != plan.b.format) {
    refuse("matrix unit {} cannot mix {} and {}; use unit f32_fma or exact", plan.unit->name,
           plan.a.format->name, plan.b.format->name);
  }
  for (const int64_t cut : arithmetic.cuts) {
    if (cut % plan.unit->step != 0)
      refuse("cuts must be multiples of the {} products of matrix unit {}, not {}", plan.unit->step,
             plan.unit->name, cut);
  }
  const bool whole_tile = arithmetic.stream_k && arithmetic.cuts.empty();
  if (arithmetic.splits > 1 && !whole_tile) plan.split_format = arithmetic.narrow_splits ? &dtype : &kF32;
  if (a.cols == 0) return plan;
  std::vector<Part> parts = whole_tile ? std::vector<Part>{{{0, a.cols}}} : cut_parts(plan, a, b, arithmetic);
  if (arithmetic.last_part_first) std::ranges::reverse(parts);
  const int64_t piece = piece_length(plan, a, b, arithmetic.interval);
  for (const Part& part : parts)
    add_pieces(plan, part, piece, scaled_block(plan, a, b), piece < a.cols || plan.scales_pieces());
  return plan;
}

void check_output(const Matrix& a, const Matrix& b, std::span<const float> out) {
  if (std::ssize(out) != element_count({a.rows, b.rows})) {
    refuse("a GEMM of {} by {} rows cannot write {} outputs", a.rows, b.rows, out.size());
  }
}

void check_arithmetic(const GemmArithmetic& arithmetic, const Scheme& scheme) {
  Matrix a = outline(scheme.activations);
  Matrix b = outline(scheme.weights);
  a.cols = b.cols = std::max(a.cols, b.cols);
  make_plan(a, b, arithmetic, *scheme.dtype);
}

bool accepts(const GemmArithmetic& arithmetic, const Scheme& scheme) {
  try {
    check_arithmetic(arithmetic, scheme);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::vector<const MatrixUnit*> units_for(const Scheme& scheme) {
  std::vector<const MatrixUnit*> units;
  for (const MatrixUnit& unit : matrix_units()) {
    // Whatever a unit can take, it can take a block at a time.
    if (accepts({std::string(unit.name), 0, Scaling::Block}, scheme)) units.push_back(&unit);
  }
  return units;
}

}  // namespace moecheck
