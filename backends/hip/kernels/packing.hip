#include "kernels/octet.h"
#include "kernels/packing.h"

namespace hip_backend {

// Null for padding. `row` counts over all experts.
DEVICE const uint8_t* find_source(const Shuffle& shuffle, int64_t row) {
  const int padded_rows = shuffle.order.padded_rows();
  const int source_row = shuffle.order.source_row(static_cast<int>(row % padded_rows));
  if (source_row < 0) return nullptr;
  return shuffle.source + (row / padded_rows * shuffle.order.rows + source_row) * shuffle.columns;
}

DEVICE void run_item(const ShuffleCodes& shuffle, int64_t item) {
  const int pieces = shuffle.padded_columns / kPieceBytes;
  const int64_t row = item / pieces;
  const int column = static_cast<int>(item % pieces) * kPieceBytes;
  const uint8_t* source = find_source(shuffle, row);
  Words<4> piece{};
  if (source != nullptr && column + kPieceBytes <= shuffle.columns && is_aligned(source)) {
    piece = *reinterpret_cast<const Words<4>*>(source + column);
  } else if (source != nullptr) {
#pragma unroll
    for (int i = 0; i < kPieceBytes; ++i) {
      if (column + i < shuffle.columns) piece.set_field<8>(i, source[column + i]);
    }
  }
  uint8_t* tile = shuffle.packed + row / kSide * kSide * shuffle.padded_columns;
  *reinterpret_cast<Words<4>*>(tile + offset_in_tile(static_cast<int>(row % kSide), column)) = piece;
}

DEVICE void run_item(const ShuffleMicroScales& shuffle, int64_t item) {
  const int64_t row = item / shuffle.padded_columns;
  const int column = static_cast<int>(item % shuffle.padded_columns);
  const uint8_t* source = find_source(shuffle, row);
  shuffle.packed[micro_scale_offset(row, column, shuffle.padded_columns)] =
      source != nullptr && column < shuffle.columns ? source[column] : kE8m0One;
}

DEVICE void run_item(const SpreadRowValues& spread, int64_t item) {
  const int64_t row = item / spread.columns * spread.height;
  const int padded_rows = spread.order.padded_rows();
  const int source_row = spread.order.source_row(static_cast<int>(row % padded_rows));
  // As a bias, -0 changes no bit.
  float value = -0.0F;
  if (spread.source != nullptr && source_row >= 0) {
    const int64_t line = row / padded_rows * ceil_div(spread.order.rows, spread.source_height) +
                         source_row / spread.source_height;
    value = spread.source[line * spread.columns + item % spread.columns];
  }
  spread.packed[item] = value;
}

void launch(const ShuffleCodes& kernel, hipStream_t stream) {
  launch_items(kernel,
               int64_t{kernel.experts} * kernel.order.padded_rows() * (kernel.padded_columns / kPieceBytes),
               stream);
}

void launch(const ShuffleMicroScales& kernel, hipStream_t stream) {
  launch_items(kernel, int64_t{kernel.experts} * kernel.order.padded_rows() * kernel.padded_columns, stream);
}

void launch(const SpreadRowValues& kernel, hipStream_t stream) {
  launch_items(kernel,
               int64_t{kernel.experts} * (kernel.order.padded_rows() / kernel.height) * kernel.columns,
               stream);
}

}  // namespace hip_backend
