// The grouped GEMM, with the packing of its weights and the sorting of its routes.
//
// Weights are mostly the M operand of the matrix unit and tokens the N operand, so that few tokens waste
// little and narrow weights can be widened in registers. A *tile* is 64 weight rows, a *step* 128 bytes of a
// token, and a *piece* one step of a tile, or two if its weights are widened.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

inline constexpr int kTileRows = 64;
inline constexpr int kStepBytes = 128;
inline constexpr int kTileMultiple = 4;  // an expert is padded to the most tiles that a block takes at once

// How weights are stored. The unit reads the first three as they are; the rest are widened to D.
// `Byte` is e4m3 or int8. One kernel takes both, since each kernel adds much to the build.
enum class WeightCode : uint8_t { Wide, E4m3, Int8, Byte, Mxfp4, Nvfp4, Int4 };

__host__ __device__ constexpr bool is_widened(WeightCode code) { return code >= WeightCode::Byte; }

__host__ __device__ constexpr int code_bits(WeightCode code) {
  if (code == WeightCode::Wide) return 16;
  return code >= WeightCode::Mxfp4 ? 4 : 8;
}

__host__ __device__ constexpr int step_columns(WeightCode code) {
  return code == WeightCode::E4m3 || code == WeightCode::Int8 ? kStepBytes : kStepBytes / 2;
}

__host__ __device__ constexpr int piece_steps(WeightCode code) { return is_widened(code) ? 2 : 1; }

// Whether the fastest widening folds a large power of two into the scales.
__host__ __device__ constexpr bool may_have_large_scales(WeightCode code, Dtype dtype) {
  return code == WeightCode::Int4 || (code == WeightCode::Mxfp4 && dtype == Dtype::Bf16);
}

// Of one tile.
__host__ __device__ constexpr int step_code_bytes(WeightCode code) {
  return kTileRows * step_columns(code) * code_bits(code) / 8;
}

__host__ __device__ constexpr int piece_code_bytes(WeightCode code) {
  return piece_steps(code) * step_code_bytes(code);
}

// A widened piece has its scales and zero points after its codes, in words that each serve two rows.
inline constexpr int kFactorWordBytes = kTileRows / 2 * 4;  // one word for all rows

// Those of a piece, unless all its columns share them.
__host__ __device__ constexpr int most_factor_words(WeightCode code, Dtype dtype) {
  if (!is_widened(code)) return 0;
  if (code == WeightCode::Mxfp4 && dtype == Dtype::Bf16) return 2;
  return code == WeightCode::Nvfp4 || code == WeightCode::Int4 ? 8 : 4;
}

// One matrix for each expert. A gated tile holds eight gate rows, then their eight up rows, and so on.
struct PackedWeights {
  uint8_t* codes = nullptr;       // [piece][piece_bytes], as shared memory wants them
  float* block_scales = nullptr;  // E4m3: [piece][4], for the even eights of rows, the odd ones, and padding
  float* row_scales = nullptr;    // optional: [expert][tile][64]
  float* row_bias = nullptr;      // likewise
  uint8_t* large_scales = nullptr;  // for each expert: whether a scale is too large for the fastest widening
  int tiles = 0;
  int steps = 0;
  int pieces = 0;        // of a tile
  int factor_words = 0;  // Int4 in groups of whole pieces has just a scale, and perhaps a zero point
  WeightCode code = WeightCode::Wide;
  Dtype dtype = Dtype::Bf16;
  bool integer = false;         // the codes are no floats
  bool restores_nvfp4 = false;  // see kNvfp4SumFactor

  __host__ __device__ constexpr int piece_bytes() const {
    return piece_code_bytes(code) + factor_words * kFactorWordBytes;
  }

  // The pieces that a block takes at once are adjacent, so one copy brings them.
  __host__ __device__ constexpr int64_t piece(int expert, int tile, int index) const {
    return (int64_t{expert} * tiles + (tile - tile % kTileMultiple)) * pieces +
           int64_t{index} * kTileMultiple + tile % kTileMultiple;
  }
};

// Packs `experts` canonical matrices into `packed`, from its expert `first_expert` on.
struct PackWeights {
  PackedWeights packed;
  const uint8_t* codes = nullptr;
  const void* block_scales = nullptr;
  const uint8_t* zero_points = nullptr;
  const float* outer_scales = nullptr;  // `outer_count` for each expert, over equal runs of rows
  const float* bias = nullptr;
  int outer_count = 0;
  ScaleCode scale_code = ScaleCode::None;  // of block_scales
  int block_rows = 1;
  int block_columns = 0;
  int first_expert = 0;
  int experts = 0;
  int rows = 0;
  int columns = 0;
  bool gated = false;
};
void launch(const PackWeights& args, const Stream& stream);

enum class Path : uint8_t { FewTokens, ManyTokens, Portable };

// What one block multiplies at a time.
struct BlockShape {
  int warpgroups;
  int tiles;
  int unit;  // tokens are multiplied in multiples of this
  int tokens;
  bool tokens_on_m = false;  // the operands change places: warpgroups share out tokens, not tiles
};

__host__ __device__ constexpr BlockShape block_shape(Path path, WeightCode code) {
  if (path == Path::Portable) return {1, 2, 32, 64};
  if (path == Path::FewTokens) return {1, 1, 16, 16};
  if (code == WeightCode::Wide) return {2, 4, 16, 160};
  if (code == WeightCode::E4m3) return {2, 4, 64, 128, true};
  // Each multiple of the unit is a loop to compile, so the rarer codes have a larger one.
  return {2, 4, code == WeightCode::Mxfp4 || code == WeightCode::Int4 ? 16 : 32, 128};
}

// Two blocks may take a batch together, each half of its tokens, and fetch its weights once for both. That
// spares the L2 cache, and power. Widened weights are too few bytes for it to matter.
__host__ __device__ constexpr bool can_pair(Path path, WeightCode code) {
  return path == Path::ManyTokens && (code == WeightCode::Wide || code == WeightCode::E4m3);
}

struct alignas(8) SortedRoute {
  int32_t index;
  float weight;
};

// A run of one expert's routes, cut into *batches* for one block or pair. Blocks take all its batches
// before they move on to other weight rows, so a band is as many tokens as should stay in the L2 cache.
struct alignas(16) Band {
  static constexpr int kMaxBatches = 32;

  int32_t expert;
  int32_t first_route;
  int32_t routes;  // 0 after the last batch
  int32_t first_batch;
};

struct Schedule {
  // So few routes need no sorting kernel on the few-token path: one warp of each block groups them.
  static constexpr int kMaxUnsorted = 32;

  Routes routes;
  SortedRoute* sorted = nullptr;  // null with bands: the routes came in order, and have no weights
  Band* bands = nullptr;          // the band of each batch; null: not sorted
  int32_t* progress = nullptr;    // at each band's first batch: the tiles that blocks have finished of it
  int max_batches = 0;
  int block_tokens = 0;  // the most that one block takes at a time
  bool paired = false;   // see can_pair()

  __host__ __device__ constexpr int batch_tokens() const { return paired ? 2 * block_tokens : block_tokens; }
};

struct SortRoutes {
  static constexpr int kMaxExperts = 4096;
  static constexpr int kMaxBlocks = 64;
  static constexpr int kJobCounters = 2;  // one for each GEMM

  Schedule schedule;              // its progress is set to zero
  int32_t* taken_jobs = nullptr;  // [kJobCounters], likewise
  int32_t* counts = nullptr;      // scratch: [kMaxBlocks][local_experts + 1]
  bool routes_ready = false;      // no kernel of this call writes them
};
void launch(const SortRoutes& args, const Stream& stream);

// The op align: the same sort, into blocks of `batch_tokens` entries.
struct AlignRoutes {
  Routes routes;
  int32_t* counts = nullptr;  // as in SortRoutes
  int batch_tokens = 0;
  int32_t* padded_count = nullptr;
  int32_t* sorted_routes = nullptr;
  int32_t* block_experts = nullptr;
};
void launch(const AlignRoutes& args, const Stream& stream);

// Rows of whole steps, aligned to 16 bytes.
struct TokenOperand {
  const uint8_t* data = nullptr;
  uint32_t pitch = 0;                   // in bytes
  const float* block_scales = nullptr;  // E4m3 only, and optional: one for each step
  ScaleLayout scale_layout;             // not packed, and its runs are those of the experts
  const float* row_scales = nullptr;    // optional, and only with the weights' row_scales
  int row_scale_pitch = 0;              // 0: one for all rows
  uint32_t rows_per_route = kOne;       // in fixed point, rounded up: exact while routes * slots < kOne

  static constexpr int64_t kMaxBytes = int64_t{16} << 32;  // the gather counts 16-byte chunks in 32 bits
  static constexpr uint32_t kOne = 1U << 31;
  __host__ __device__ constexpr uint32_t row_of(uint32_t route) const {
    return uint64_t{route} * rows_per_route / kOne;
  }
  __host__ __device__ constexpr uint32_t first_scale(int expert, uint32_t row) const {
    return expert * scale_layout.run_gap + row * scale_layout.row_pitch;
  }
};

// Row r of each result belongs to route r, and has `columns` elements.
struct GemmResults {
  float* raw = nullptr;         // unrounded, in place of all the others
  uint16_t* values = nullptr;   // D; optional when there are codes
  uint16_t* gate_up = nullptr;  // optional: what the activation got, a row of gates and then one of ups
  uint8_t* codes = nullptr;     // optional, on the many-token path: `values` as e4m3 in groups of 128
  float* code_scales = nullptr;
  int columns = 0;       // a multiple of 8, unless raw
  int used_columns = 0;  // the activation writes zeros after these
};

struct GroupedGemm {
  PackedWeights weights;
  TokenOperand tokens;
  Schedule schedule;
  GemmResults results;
  Activation activation;  // none without a table
  Path path = Path::FewTokens;
  int tiles = 0;                  // those that the results need
  int32_t* taken_jobs = nullptr;  // a counter at zero; null: jobs are dealt to the blocks in turn
  // Above 0: the tokens come from a GEMM of so many tiles, which reports its progress on the same schedule.
  // A band then starts once its own tokens are there, while that GEMM still works on others.
  int awaited_tiles = 0;
  bool reports_progress = false;
  uint32_t likely_bytes = 0;  // of the first weights, which go to the L2 cache before the schedule is ready
  bool weigh_routed = false;  // results are multiplied by their route's weight
  bool weigh_shared = false;  // the same for the fused shared expert
  bool weigh_activated = false;  // those weights multiply the activation's results instead
  bool schedule_ready = false;   // it was complete before the previous kernel let this one start
};

// Each is compiled in a file of its own.
void launch_hopper_direct(const GroupedGemm& args, const Stream& stream);
void launch_hopper_widened(const GroupedGemm& args, const Stream& stream);
void launch_portable(const GroupedGemm& args, Stream stream);

inline void launch(const GroupedGemm& args, const Stream& stream) {
  if (args.path == Path::Portable) return launch_portable(args, stream);
  return is_widened(args.weights.code) ? launch_hopper_widened(args, stream)
                                       : launch_hopper_direct(args, stream);
}

}  // namespace cuda_backend
