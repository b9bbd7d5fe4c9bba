// The matrix units that the reference models, as data. docs/matrix-units.md has the algorithms.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>

#include "reference/core/names.h"
#include "reference/formats/format.h"

namespace moecheck {

enum class UnitAlgorithm : uint8_t {
  Exact,
  Fma,
  MulAdd,
  Truncated,
  WidenedChained,
  WidenedLateAdd,
  Grouped,
  Pairwise,
  RoundDown,
  RoundDownEvenOdd,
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
