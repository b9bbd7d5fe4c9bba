// The kernels that measure a device's ceilings.
#pragma once

#include "kernels/lane_maps.h"
#include "kernels/types.h"

namespace hip_backend {

// Pseudo-random bits, which draw the power that real data does.
struct FillNoise {
  Words<4>* memory;
  int64_t count;
};

// The memory is scratch: a little of it may be overwritten.
struct ReadMemory {
  static constexpr int kThreads = 256;
  Words<4>* memory;
  int64_t count;
};

// Independent chains of one matrix instruction, on operands that stay in registers.
struct RepeatInstruction {
  Target target;
  Element element;
  int blocks;
  int rounds;
  Words<4>* scratch;
};

void launch(const FillNoise& kernel, hipStream_t stream);
void launch(const ReadMemory& kernel, hipStream_t stream);
// Returns the number of operations, of which a product and its addition are two.
double launch(const RepeatInstruction& kernel, hipStream_t stream);

}  // namespace hip_backend
