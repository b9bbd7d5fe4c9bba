// AITER's shuffled layouts of weights and e8m0 scales, and the kernels that make them.
#pragma once

#include "kernels/lane_maps.h"
#include "kernels/types.h"

namespace hip_backend {

// Rows are kept in tiles of 16, and a wave multiplies a pair of tiles: gate and up, or else two neighbours.
struct RowOrder {
  int rows = 0;
  bool gated = false;
  bool interleaved = false;  // gate and up tiles alternate; else all gate tiles come first

  ANYWHERE int results() const { return gated ? rows / 2 : rows; }
  ANYWHERE int pairs() const { return ceil_div(results(), gated ? kSide : 2 * kSide); }
  ANYWHERE int padded_rows() const { return pairs() * 2 * kSide; }
  ANYWHERE int tile(int pair, int member) const {
    return gated && !interleaved ? member * pairs() + pair : 2 * pair + member;
  }

  // -1 for padding.
  ANYWHERE int source_row(int packed_row) const {
    if (!gated) return packed_row < rows ? packed_row : -1;
    const int in_tile = packed_row / kSide;
    const int member = interleaved ? in_tile % 2 : in_tile / pairs();
    const int result = (interleaved ? in_tile / 2 : in_tile % pairs()) * kSide + packed_row % kSide;
    return result < results() ? member * results() + result : -1;
  }
};

inline constexpr int kPieceBytes = 16;
inline constexpr int kScaleColumnMultiple = 8;

// shuffle_weight: a tile is a sequence of blocks of 16 rows by 16 bytes.
ANYWHERE constexpr int offset_in_tile(int line, int byte) {
  return (byte / kPieceBytes * kSide + line) * kPieceBytes + byte % kPieceBytes;
}

// e8m0_shuffle: [rows / 32, 2, 16, columns / 8, 2, 4] is stored as [rows / 32, columns / 8, 4, 16, 2, 2].
ANYWHERE constexpr int64_t micro_scale_offset(int64_t row, int column, int padded_columns) {
  const int64_t block = row / 32 * (padded_columns / kScaleColumnMultiple) + column / kScaleColumnMultiple;
  return ((block * 4 + column % 4) * kSide + row % kSide) * 4 + int64_t{column / 4 % 2} * 2 + row / kSide % 2;
}

struct PackedWeights {
  RowOrder order;
  int steps = 0;
  Element element = Element::Bf16;
  uint8_t* codes = nullptr;
  uint8_t* micro_scales = nullptr;
  float* step_scales = nullptr;  // [experts, tiles, steps]
  float* row_scales = nullptr;   // [experts, padded rows]
  float* bias = nullptr;         // the same

  ANYWHERE int row_bytes() const { return steps * (kStep * bits_of(element) / 8); }
  ANYWHERE int micro_columns() const { return round_up(steps * (kStep / kMicroBlock), kScaleColumnMultiple); }
};

// From [experts, rows, columns] bytes to [experts, padded rows, padded columns], shuffled.
struct Shuffle {
  const uint8_t* source;
  uint8_t* packed;
  int experts;
  RowOrder order;
  int columns;
  int padded_columns;
};
struct ShuffleCodes : Shuffle {};
struct ShuffleMicroScales : Shuffle {};

// From [experts, ceil(rows / source_height), columns] floats to [experts, padded rows / height, columns].
struct SpreadRowValues {
  const float* source;  // null: all are padding
  float* packed;
  int experts;
  RowOrder order;
  int source_height = 1;
  int height = 1;
  int columns = 1;
};

void launch(const ShuffleCodes& kernel, hipStream_t stream);
void launch(const ShuffleMicroScales& kernel, hipStream_t stream);
void launch(const SpreadRowValues& kernel, hipStream_t stream);

}  // namespace hip_backend
