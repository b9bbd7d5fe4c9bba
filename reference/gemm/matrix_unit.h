// The matrix units that the reference models, as data. unit_models.cpp runs their algorithms.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>

#include "reference/core/names.h"
#include "reference/formats/format.h"

namespace moecheck {

// How a step adds its products to the accumulator c. F is `aligned_bits`, and R is `result_bits`.
enum class UnitAlgorithm : uint8_t {
  Exact,
  Fma,
  MulAdd,
  // Cuts c and each product to F bits below their largest exponent, adds them exactly, and cuts the sum to R
  // bits. A product's exponent is the sum of its operands' and their block scales'. Zeros take no part.
  Truncated,
  // Both widen FP8 to fp16 and take two truncated steps: over the positions that are 0 or 1 modulo 4, and
  // over the others. The first starts from c. The second starts from 0, and then adds c in fp32.
  WidenedChained,
  WidenedLateAdd,
  // Sums each group of products exactly, and scales it. The groups are then the terms of a truncated sum.
  Grouped,
  // Rounds products to fp32, and adds them as a balanced tree and then to c. Subnormals become zero.
  Pairwise,
  // Both cut the products to F bits below their own largest exponent, and round their sum and c down as they
  // align the two. The second sums the even and the odd positions apart, and drops a c that is far smaller.
  RoundDown,
  RoundDownEvenOdd,
  // Both are exact in int32, which wraps, or saturates after each step.
  Wrapping,
  Saturating
};

enum class UnitEvidence : uint8_t { Definition, Measured, PublishedRecordings, PublishedModel, Declared };
inline constexpr EnumNames<UnitEvidence, 5> kEvidenceNames{
    "evidence",
    {"by definition", "measured", "measured by others", "published model only", "declared by its user"}};

// Toward zero, toward minus infinity, and to nearest even.
enum class UnitRounding : uint8_t { Truncate, Down, Even };
inline constexpr EnumNames<UnitRounding, 3> kUnitRoundingNames{"rounding", {"truncate", "down", "even"}};

// Formats, and then nulls.
using UnitInputs = std::array<const Format*, 7>;

inline constexpr int kNoExponentFloor = -1000;

struct MatrixUnit {
  std::string_view name;
  std::string_view hardware;
  UnitEvidence evidence;
  UnitInputs inputs;  // all null: any
  UnitAlgorithm algorithm;
  int step = 1;                           // products that one step consumes
  int aligned_bits = 0;                   // fraction bits that a term keeps below the alignment exponent
  int result_bits = 23;                   // fraction bits of the result
  int exponent_floor = kNoExponentFloor;  // the lowest alignment exponent
  int scale_group = 0;                    // products under one block scale; 0: the unit takes none
  UnitRounding term_rounding = UnitRounding::Truncate;    // to `aligned_bits`
  UnitRounding result_rounding = UnitRounding::Truncate;  // to `result_bits`

  // `exact` and the fp32 chains, which take any operands.
  bool software() const { return inputs[0] == nullptr; }
  bool takes(const Format& format) const { return software() || std::ranges::count(inputs, &format) > 0; }
  bool widens() const {
    return algorithm == UnitAlgorithm::WidenedChained || algorithm == UnitAlgorithm::WidenedLateAdd;
  }
  bool integer() const { return inputs[0] == &kInt8; }
};

// The units that have a name of their own.
std::span<const MatrixUnit> matrix_units();
// Takes such a name, or declares a unit as BASE/field=value/..., where BASE is a name or an algorithm:
// "sm90/F=16", "truncated/L=32/F=13". A declared unit is named by its unit_text(), and lives as long as the
// program. Any thread may call this.
const MatrixUnit& find_unit(std::string_view text);
// The one text that declares this arithmetic, such as "truncated/inputs=bf16+fp16/L=16/F=25/floor=-133". It
// does not depend on the unit's name, so find_unit(unit_text(copy)) gives a unit for a changed copy.
std::string unit_text(const MatrixUnit& unit);

std::string describe_inputs(const MatrixUnit& unit);  // "bf16, fp16"

}  // namespace moecheck
