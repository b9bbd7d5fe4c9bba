// What each matrix unit returns for c + sum of a[k] * b[k], in plain scalar code.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "reference/gemm/matrix_unit.h"

namespace moecheck {

// NVIDIA's NaN. The reference returns no other, so that its bits do not depend on the CPU.
inline constexpr float kCanonicalNan = std::bit_cast<float>(uint32_t{0x7FFFFFFF});

// One side of a chain.
struct ChainOperand {
  const Format* format;  // that which the unit takes them in
  std::span<const float> values;
  const Format* scale_format = nullptr;  // only for a unit with a scale_group; null: every scale is 1
  std::span<const float> scales;         // one beside each value
};

// The chain of steps over a and b, from c. A short last step is filled with zeros.
float run_chain(const MatrixUnit& unit, const ChainOperand& a, const ChainOperand& b, float c);
// Runs the chain on an integer unit.
int32_t run_integer_chain(const MatrixUnit& unit, const ChainOperand& a, const ChainOperand& b, int32_t c);

}  // namespace moecheck
