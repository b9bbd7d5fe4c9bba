// Launches on the current device's default stream. Pointers are to device memory.
#pragma once

#include "confirm/device.h"

namespace moecheck::confirm {

// Replaces each x by its output.
void launch_function(Function function, uint32_t* x, const uint32_t* y, uint32_t count);
// `checksums` must start as zeros.
void launch_checksums(Function function, const uint32_t* blocks, uint64_t* checksums, uint32_t count);
void launch_mma(Instruction instruction, Tile* tiles, uint32_t count);
void launch_wgmma(Instruction instruction, Tile* tiles, uint32_t count);

}  // namespace moecheck::confirm
