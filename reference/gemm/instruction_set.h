#pragma once

#include "reference/core/names.h"

namespace moecheck {

// What multiply() may use. Each gives the same bits.
enum class InstructionSet : uint8_t { Portable, Avx2, Avx512 };
inline constexpr EnumNames<InstructionSet, 3> kInstructionSetNames{"instruction set",
                                                                   {"portable", "avx2", "avx512"}};

// The best that this CPU has, up to the cap.
InstructionSet instruction_set();
// Replaces the cap, which starts as the environment variable MOECHECK_ISA.
void cap_instruction_set(InstructionSet cap);

}  // namespace moecheck
