// A tile's sums in the registers of four warps. mma.sync and wgmma lay them out alike.
#pragma once

#include "confirm/device.h"

namespace moecheck::confirm {

inline constexpr int kTileThreads = 128;

// A warp has 16 rows. Each four of its lanes share one of the first eight, and the row that is 8 below it.
__device__ inline int lane_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// The sum that this thread holds in its register `i`, of four.
__device__ inline uint32_t& lane_sum(Tile& tile, int i) {
  return tile.sums[lane_row() + i / 2 * 8][threadIdx.x % 4 * 2 + i % 2];
}

}  // namespace moecheck::confirm
