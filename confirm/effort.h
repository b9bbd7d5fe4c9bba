// How many inputs a comparison tries.
#pragma once

#include <cstdint>

namespace moecheck::confirm {

struct Effort {
  uint32_t block_stride;  // the four primitives run on every so many blocks of inputs
  int64_t sample_blocks;  // of inputs for each compound function
  int64_t tiles;          // for each matrix instruction
};

inline constexpr Effort kFullEffort{1, 512, 2048};
// A stride that is odd still reaches every segment of every table, at some exponent.
inline constexpr Effort kQuickEffort{31, 16, 256};

}  // namespace moecheck::confirm
