// Both operands are read in strips: kLanes rows by one chunk, small enough to stay in the first-level cache.
#pragma once

#include "reference/gemm/simd/decode.h"

namespace moecheck::MOECHECK_SIMD {

struct alignas(64) Strip {
  F32 values[kChunkLength];
  F32 block_scales[kChunkLength / kScaleLength];  // 1 where there are none
  F32 row_scale;

  // What Kernel::prepare() adds. Each kernel uses a few of these.
  U32 largest;                      // the bits of the largest magnitude
  U32 below_smallest;               // one less than those of the smallest that is not zero
  F64 energy[2];                    // the sum of squares, over the piece so far
  F64 quantum[2];                   // a power of two that divides every value of the piece so far
  U32 exponents[kChunkLength / 4];  // a byte for each value
  union {
    U32 flips[kChunkLength];      // a sign bit for each value
    U32 pairs[kChunkLength / 2];  // an int16 for each value
    F64 doubles[kChunkLength][2];
  };
};

inline ColumnOrder plain_order() {
  ColumnOrder order;
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// One operand, and how to decode it.
struct Operand {
  const Matrix& matrix;
  const OperandPlan& plan;
  ColumnOrder order;
  std::unique_ptr<Decoder> codes = make_decoder(*matrix.format);
  std::unique_ptr<Decoder> scales =
      plan.block_scales == BlockScales::Absent ? nullptr : make_decoder(*matrix.scale_format);
  std::unique_ptr<Decoder> zeros = matrix.zero ? decoder_of<8>(IntegerCodes<8>{false}) : nullptr;
};

// Brings whole rows into the second-level cache. Memory serves them in address order much faster than it
// serves a little of each row, and small helpings overlap with arithmetic where large ones would stall it.
class Prefetcher {
 public:
  // Rows [begin, end) of a 2-D tensor, as far as it has them, in so many helpings.
  Prefetcher(const Tensor& tensor, int64_t begin, int64_t end, int64_t helpings) {
    if (!tensor || begin >= tensor.dim(0)) return;
    const size_t stride = tensor.bytes().size() / tensor.dim(0);
    rest_ = tensor.bytes().subspan(begin * stride, (std::min(end, tensor.dim(0)) - begin) * stride);
    helping_ = round_up(ceil_div(std::ssize(rest_), helpings), kLineBytes);
  }

  void advance() {
    const size_t bytes = std::min(helping_, rest_.size());
    for (size_t offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(&rest_[offset], 0, 2);
    rest_ = rest_.subspan(bytes);
  }

 private:
  static constexpr int kLineBytes = 64;

  std::span<const std::byte> rest_;
  size_t helping_ = 0;
};

// Reads the strips of kLanes rows. Lanes past the last row repeat it.
class StripReader {
 public:
  void open(const Operand& operand, int64_t first_row) {
    const Matrix& matrix = operand.matrix;
    operand_ = &operand;
    for (int lane = 0; lane < kLanes; ++lane) {
      rows_[lane] = std::min(first_row + lane, matrix.rows - 1);
      row_scale_[lane] = matrix.row_scale.empty() ? 1 : matrix.row_scale[rows_[lane]];
    }

    codes_ = locate(matrix.codes, 1);
    if (operand.scales) read_blocks(*operand.scales, matrix.block_scale, scales_);
    if (operand.zeros) read_blocks(*operand.zeros, matrix.zero, zeros_);
  }

  void read(const Chunk& chunk, Strip& strip) const {
    const Operand& operand = *operand_;
    operand.codes->decode(codes_, chunk.begin, chunk.length, operand.order, strip.values);
    strip.row_scale = row_scale_;
    for (F32& scale : strip.block_scales) scale = splat(1.0F);
    if (operand.scales) apply_blocks(chunk, strip);
    for (int k = chunk.length; k < chunk.padded; ++k) strip.values[operand.order[k]] = F32{};
    if (operand.plan.rounded) {
      const Rounder round(*operand.plan.format);
      for (int k = 0; k < chunk.padded; ++k) strip.values[k] = round(strip.values[k]);
    }
  }

 private:
  struct alignas(64) Blocks {
    F32 values[kChunkLength];
  };

  LaneRows locate(const Tensor& tensor, int64_t block_rows) const {
    const std::byte* data = tensor.bytes().data();
    const int64_t stride = std::ssize(tensor.bytes()) / tensor.dim(0);

    LaneRows rows{{}, data + tensor.bytes().size()};
    for (int lane = 0; lane < kLanes; ++lane) rows.starts[lane] = data + rows_[lane] / block_rows * stride;
    return rows;
  }

  void read_blocks(const Decoder& decoder, const Tensor& tensor, std::vector<Blocks>& out) const {
    const LaneRows rows = locate(tensor, operand_->matrix.block_rows);
    const int64_t count = ceil_div(operand_->matrix.cols, operand_->matrix.block_cols);
    out.resize(ceil_div(count, kChunkLength));
    for (int64_t first = 0; first < count; first += kChunkLength) {
      decoder.decode(rows, first, std::min<int64_t>(kChunkLength, count - first), plain_order(),
                     out[first / kChunkLength].values);
    }
  }

  void apply_blocks(const Chunk& chunk, Strip& strip) const {
    const Operand& operand = *operand_;
    int64_t block = chunk.begin / operand.matrix.block_cols;
    for (int first = 0; first < chunk.length; first += kScaleLength) {
      if (chunk.begin + first >= (block + 1) * operand.matrix.block_cols) ++block;
      const F32 scale = scales_[block / kChunkLength].values[block % kChunkLength];
      // Columns past the chunk's end are zeroed afterwards.
      const std::span<const uint8_t, kScaleLength> values(&operand.order[first], kScaleLength);
      if (operand.zeros) {
        const F32 zero = zeros_[block / kChunkLength].values[block % kChunkLength];
        MOECHECK_UNROLL
        for (const uint8_t k : values) strip.values[k] -= zero;
      }
      if (operand.plan.block_scales == BlockScales::InValues) {
        MOECHECK_UNROLL
        for (const uint8_t k : values) strip.values[k] *= scale;
      } else {
        strip.block_scales[first / kScaleLength] = scale;
      }
    }
  }

  alignas(64) F32 row_scale_;
  const Operand* operand_ = nullptr;
  std::array<int64_t, kLanes> rows_;

  LaneRows codes_;
  std::vector<Blocks> scales_;
  std::vector<Blocks> zeros_;
};

}  // namespace moecheck::MOECHECK_SIMD
