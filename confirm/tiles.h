// Operands for one matrix instruction, and what a unit makes of them.
#pragma once

#include <vector>

#include "confirm/device.h"
#include "reference/gemm/matrix_unit.h"

namespace moecheck::confirm {

// Random operands that tell units apart: cancellation, carries, subnormals, zeros, overflow and specials.
Tile hard_tile(const Format& format, uint64_t seed);

// The values of the first `depth` codes of a row.
std::vector<float> row_values(const Format& format, const uint32_t* row, int depth);

// The tile with its new sums, after one instruction of `depth` products on this unit.
Tile multiply_tile(const MatrixUnit& unit, const Format& format, int depth, Tile tile);

}  // namespace moecheck::confirm
