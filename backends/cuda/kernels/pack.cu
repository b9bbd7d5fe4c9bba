// From canonical weights to PackedWeights. Padding is zero, so it changes no sum.
#include "kernels/launch.cuh"
#include "kernels/widen.cuh"

namespace cuda_backend {
namespace {

// One piece, in the canonical tensors.
class SourcePiece {
 public:
  __device__ SourcePiece(const PackWeights& args, int64_t index)
      : args_(args),
        expert_(index / args.packed.pieces / args.packed.tiles),
        tile_(index / args.packed.pieces % args.packed.tiles),
        index_(index % args.packed.pieces) {}

  __device__ int64_t piece() const { return args_.packed.piece(args_.first_expert + expert_, tile_, index_); }

  // Counted through all experts, or -1 for padding.
  __device__ int64_t row(int tile_row) const {
    const int rows = args_.gated ? args_.rows / 2 : args_.rows;
    const int row = args_.gated ? tile_ * (kTileRows / 2) + tile_row / 16 * 8 + tile_row % 8
                                : tile_ * kTileRows + tile_row;
    if (row >= rows) return -1;
    return int64_t{expert_} * args_.rows + row + (args_.gated && tile_row % 16 >= 8 ? rows : 0);
  }

  __device__ Packed swizzled_chunk(int index) const {
    const int tile_row = index / 8;
    const int row_bytes = args_.columns * (code_bits(args_.packed.code) / 8);
    const int first = index_ * kStepBytes + (index % 8 ^ tile_row % 8) * 16;
    if (row(tile_row) < 0) return {};
    const uint8_t* from = args_.codes + row(tile_row) * row_bytes + first;
    if (first + 16 <= row_bytes && is_aligned(from)) return load_aligned(from);
    Packed chunk{};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (first + i < row_bytes) chunk.pairs[i / 4] |= uint32_t{from[i]} << i % 4 * 8;
    }
    return chunk;
  }

  // Of an E4m3 tile.
  __device__ float fp8_block_scale(int tile_row) const {
    if (args_.block_scales == nullptr || row(tile_row) < 0) return 1;
    return block_scale(row(tile_row), index_ * kStepBytes);
  }

  // See widen.cuh.
  __device__ uint32_t widened_word(int index) const {
    const WeightCode code = args_.packed.code;
    if (const int factor = index - piece_code_bytes(code) / 4; factor >= 0) return factor_word(factor);
    const int step = index / (step_code_bytes(code) / 4);
    index %= step_code_bytes(code) / 4;
    const int thread = index / 4 % kWarpgroupSize;
    const int word_pairs = 16 / code_bits(code);
    uint32_t word = 0;
    for (int i = 0; i < word_pairs; ++i) {
      const int pair = (index / (4 * kWarpgroupSize) * 4 + index % 4) * word_pairs + i;
      const int tile_row = fragment_row(thread) + pair % 2 * 8;
      const int column = first_column(step) + pair / 2 * 8 + thread % 4 * 2;
      const uint32_t codes = widened_code(row(tile_row), column) | widened_code(row(tile_row), column + 1)
                                                                       << 16;
      word |=
          has_fp4_bits(code, args_.packed.dtype) ? place_fp4_pair(codes, i) : codes << i * code_bits(code);
    }
    return word;
  }

 private:
  __device__ static int fragment_row(int thread) { return thread / kWarpSize * 16 + thread % kWarpSize / 4; }

  __device__ int first_column(int step) const {
    return (index_ * piece_steps(args_.packed.code) + step) * step_columns(args_.packed.code);
  }

  __device__ uint32_t factor_word(int index) const {
    constexpr int kRowPairs = kTileRows / 2;
    const PackedWeights& packed = args_.packed;
    const int step_words = most_factor_words(packed.code, packed.dtype) / 2;
    const bool shared = packed.factor_words < 2 * step_words;
    const int tile_row = fragment_row((shared ? index : index / step_words) % kRowPairs * 4);
    const int step = shared ? 0 : index / step_words / kRowPairs;
    const auto of_rows = [&](int factor) {
      return row_factor(tile_row, step, factor) | row_factor(tile_row + 8, step, factor) << 16;
    };
    if (step_words > 1) return of_rows(shared ? index / kRowPairs * 2 : index % step_words);
    return place_mx_scales(of_rows(0), 0) | place_mx_scales(of_rows(1), 1);
  }

  __device__ int64_t scale_index(int64_t row, int column) const {
    if (args_.block_rows > 1) {
      const int within = row - int64_t{expert_} * args_.rows;
      row = int64_t{expert_} * ceil_div(args_.rows, args_.block_rows) + within / args_.block_rows;
    }
    return row * ceil_div(args_.columns, args_.block_columns) + column / args_.block_columns;
  }

  __device__ float block_scale(int64_t row, int column) const {
    if (args_.scale_code == ScaleCode::None) return 1;
    return load_scale(args_.block_scales, scale_index(row, column), args_.scale_code, args_.packed.dtype);
  }

  __device__ uint32_t stored_code(int64_t row, int column) const {
    if (row < 0 || column >= args_.columns) return 0;
    if (code_bits(args_.packed.code) == 8) return args_.codes[row * args_.columns + column];
    return args_.codes[row * ceil_div(args_.columns, 2) + column / 2] >> column % 2 * 4 & 15;
  }

  __device__ float nearest_in_dtype(float power_of_two) const {
    if (isnan(power_of_two)) return power_of_two;
    if (args_.packed.dtype == Dtype::Bf16)
      return args_.packed.code == WeightCode::Mxfp4 ? fminf(power_of_two, kLargestMxScale) : power_of_two;
    return fminf(fmaxf(power_of_two, 0x1p-24F), 0x1p15F);
  }

  // Where an MX scale cannot be stored, the code changes so that the nearest scale gives the same D value.
  __device__ uint32_t widened_code(int64_t row, int column) const {
    const WeightCode kind = args_.packed.code;
    const uint32_t code = stored_code(row, column);
    if (code == 0 || args_.scale_code != ScaleCode::E8m0) return code;
    const float scale = block_scale(row, column);
    if (isnan(scale) || nearest_in_dtype(scale) == scale) return code;
    const float value = (kind == WeightCode::Byte ? decode_e4m3(code) : decode_e2m1(code)) * scale;
    const float rescaled = round_to(args_.packed.dtype, value) / nearest_in_dtype(scale);
    return kind == WeightCode::Byte ? encode_e4m3(rescaled) : encode_e2m1(rescaled);
  }

  __device__ uint32_t row_factor(int tile_row, int step, int index) const {
    const WeightCode kind = args_.packed.code;
    const Dtype dtype = args_.packed.dtype;
    const int64_t source = row(tile_row);
    const int column = first_column(step) + (kind == WeightCode::Nvfp4 ? index * 16 : index % 2 * 32);
    const bool folded = has_fp4_bits(kind, dtype);
    if (source < 0 || column >= args_.columns) return 0;
    if (kind == WeightCode::Int4 && index >= 2) {
      const int zero = args_.zero_points != nullptr ? args_.zero_points[scale_index(source, column)] : 8;
      return narrow(dtype, widen(dtype, integer_base(dtype)) + zero);
    }
    float scale = block_scale(source, column);
    if (kind == WeightCode::Nvfp4)
      return narrow(dtype, scale * (folded ? kFp4BitsFactor / kNvfp4SumFactor : 1));
    if (args_.scale_code == ScaleCode::E8m0) scale = nearest_in_dtype(scale);
    // A NaN code makes the row's every result NaN, and so does a NaN scale.
    for (int i = 0; kind == WeightCode::Byte && !args_.packed.integer && i < 32; ++i) {
      if ((stored_code(source, column + i) & 0x7f) == 0x7f) scale = nanf("");
    }
    if (may_have_large_scales(kind, dtype) &&
        !(fabsf(scale) < (folded ? kFirstLargeMxScale : kFirstLargeInt4Scale)))
      args_.packed.large_scales[args_.first_expert + expert_] = 1;
    return folded ? mx_scale_byte(__float_as_uint(scale) >> 23 & 255) : narrow(dtype, scale);
  }

  const PackWeights& args_;
  const int expert_;
  const int tile_;
  const int index_;
};

__device__ void pack_row_factors(const PackWeights& args, int64_t row, int64_t packed_row) {
  if (args.packed.row_scales != nullptr) {
    const bool given = row >= 0 && args.outer_scales != nullptr;
    args.packed.row_scales[packed_row] = given ? args.outer_scales[row / (args.rows / args.outer_count)] : 1;
  }
  if (args.packed.row_bias != nullptr) {
    args.packed.row_bias[packed_row] = row < 0 || args.bias == nullptr ? -0.0F : args.bias[row];
  }
}

__global__ void pack_weights(const __grid_constant__ PackWeights args) {
  const PackedWeights& packed = args.packed;
  const int64_t expert_pieces = int64_t{packed.tiles} * packed.pieces;
  const int thread = threadIdx.x;
  for (int64_t index = blockIdx.x; index < args.experts * expert_pieces; index += gridDim.x) {
    const SourcePiece source(args, index);
    const int64_t piece = source.piece();
    uint8_t* codes = packed.codes + piece * packed.piece_bytes();
    if (is_widened(packed.code)) {
      for (int word = thread; word < packed.piece_bytes() / 4; word += kRowThreads) {
        reinterpret_cast<uint32_t*>(codes)[word] = source.widened_word(word);
      }
    } else {
      for (int chunk = thread; chunk < packed.piece_bytes() / 16; chunk += kRowThreads) {
        store_aligned(codes + chunk * sizeof(Packed), source.swizzled_chunk(chunk));
      }
    }
    if (packed.block_scales != nullptr && thread < 4) {
      packed.block_scales[piece * 4 + thread] = source.fp8_block_scale(thread * 8);
    }
    if (index % packed.pieces == 0 && thread < kTileRows) {
      const int64_t tile = (args.first_expert * expert_pieces + index) / packed.pieces;
      pack_row_factors(args, source.row(thread), tile * kTileRows + thread);
    }
  }
}

}  // namespace

void launch(const PackWeights& args, const Stream& stream) {
  const int64_t pieces = int64_t{args.experts} * args.packed.tiles * args.packed.pieces;
  if (args.packed.large_scales != nullptr)
    check(cudaMemsetAsync(args.packed.large_scales + args.first_expert, 0, args.experts, stream.handle));
  launch_kernel(pack_weights, strided_grid(pieces * kRowThreads, stream), stream, args);
}

}  // namespace cuda_backend
