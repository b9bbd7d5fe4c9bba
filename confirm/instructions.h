// Compares the matrix instructions of a device with the reference's matrix units.
#pragma once

#include <span>
#include <string_view>

#include "confirm/device.h"
#include "confirm/effort.h"
#include "confirm/finding.h"
#include "reference/formats/format.h"

namespace moecheck::confirm {

struct InstructionModel {
  std::string_view name;
  Instruction instruction;
  const Format* format;
  int depth;
  // The unit that claims this instruction on a device of that capability. Empty: the device lacks it.
  std::string_view (*claim)(int capability);
};

std::span<const InstructionModel> instruction_models();

// If the unit that claims the instruction differs, the note names any other that fits.
Finding compare_instruction(Device& device, const InstructionModel& model, const Effort& effort);

}  // namespace moecheck::confirm
