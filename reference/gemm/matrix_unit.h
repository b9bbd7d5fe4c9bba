// The matrix units that the reference models, as data. docs/matrix-units.md has the algorithms.
#pragma once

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

enum class UnitEvidence : uint8_t { Definition, Measured, PublishedRecordings, PublishedModel };
inline constexpr EnumNames<UnitEvidence, 4> kEvidenceNames{
    "evidence", {"by definition", "measured", "measured by others", "published model only"}};

inline constexpr int kNoExponentFloor = -1000;

struct MatrixUnit {
  std::string_view name;
  std::string_view hardware;
  UnitEvidence evidence;
  std::array<const Format*, 2> inputs;  // null: any
  UnitAlgorithm algorithm;
  int step = 1;                           // products that one step consumes
  int aligned_bits = 0;                   // fraction bits that a term keeps below the alignment exponent
  int result_bits = 23;                   // fraction bits of the result
  int exponent_floor = kNoExponentFloor;  // the lowest alignment exponent
  int scale_group = 0;                    // products under one block scale; 0: the unit takes none

  // `exact` and the fp32 chains, which take any operands.
  bool software() const { return inputs[0] == nullptr; }
  bool takes(const Format& format) const {
    return software() || inputs[0] == &format || inputs[1] == &format;
  }
  bool widens() const {
    return algorithm == UnitAlgorithm::WidenedChained || algorithm == UnitAlgorithm::WidenedLateAdd;
  }
  bool integer() const { return inputs[0] == &kInt8; }
};

std::span<const MatrixUnit> matrix_units();
const MatrixUnit& find_unit(std::string_view name);

std::string describe_inputs(const MatrixUnit& unit);  // "bf16, fp16"

}  // namespace moecheck
