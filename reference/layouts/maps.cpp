#include "reference/layouts/maps.h"

#include <string_view>

#include "reference/core/error.h"

namespace moecheck::layouts {
namespace {

void require_multiple(std::string_view step, std::string_view axis, int64_t extent, int64_t multiple) {
  if (extent % multiple != 0) {
    refuse("{} needs a multiple of {} {}, not {}; {} would work", step, multiple, axis, extent,
           round_up(extent, multiple));
  }
}

void require_positive(std::string_view name, int64_t value) {
  if (value <= 0) refuse("{} must be above 0, not {}", name, value);
}

}  // namespace

void swap_halves(IndexMap& map) {
  require_multiple("swapping halves", "rows", map.rows(), 2);
  map.reverse(2);
}

void interleave_halves(IndexMap& map) {
  require_multiple("interleaving halves", "rows", map.rows(), 2);
  map.permute({2, map.rows() / 2, map.cols()}, {1, 0, 2});
}

void deinterleave_halves(IndexMap& map) {
  require_multiple("separating halves", "rows", map.rows(), 2);
  map.permute({map.rows() / 2, 2, map.cols()}, {1, 0, 2});
}

void transpose(IndexMap& map) {
  map.permute({map.rows(), map.cols()}, {1, 0}).reshape_matrices({map.cols(), map.rows()});
}

void trtllm_shuffle_rows(IndexMap& map, int64_t tile_m) {
  require_positive("tile_m", tile_m);
  const int64_t block = tile_m % 128 == 0 ? 32 : 16;
  require_multiple("TRT-LLM's row shuffle", "rows", map.rows(), block);
  map.permute({map.rows() / block, 8, block / 8, map.cols()}, {0, 2, 1, 3});
}

void swizzle_scales(IndexMap& map, int64_t tile_rows) {
  if (tile_rows != 128 && tile_rows != 8) refuse("scale tiles have 128 or 8 rows, not {}", tile_rows);
  map.pad(round_up(map.rows(), tile_rows), round_up(map.cols(), 4));
  const int64_t strips = tile_rows == 128 ? 4 : 1;
  map.permute({map.rows() / tile_rows, strips, tile_rows / strips, map.cols() / 4, 4}, {0, 3, 2, 1, 4});
}

void trtllm_shuffle_scales(IndexMap& map, int64_t tile_m) {
  require_multiple("TRT-LLM's scale shuffle", "rows", map.rows(), 128);
  trtllm_shuffle_rows(map, tile_m);
  swizzle_scales(map);
}

void block_major_k(IndexMap& map, int64_t block) {
  require_positive("block_k", block);
  require_multiple("the block-major layout", "columns", map.cols(), block);
  const int64_t blocks = map.cols() / block;
  map.permute({map.rows(), blocks, block}, {1, 0, 2}).reshape_matrices({blocks, map.rows(), block});
}

void aiter_shuffle_weight(IndexMap& map, int64_t run) {
  require_multiple("AITER's weight shuffle", "rows", map.rows(), 16);
  require_multiple("AITER's weight shuffle", "stored columns", map.cols(), 32);
  map.permute({map.rows() / 16, 16, map.cols() / run, run}, {0, 2, 1, 3});
}

void aiter_shuffle_weight_a16w4(IndexMap& map, bool gate_up) {
  const int64_t halves = gate_up ? 2 : 1;
  require_multiple("AITER's a16w4 shuffle", "rows", map.rows(), 16 * halves);
  require_multiple("AITER's a16w4 shuffle", "bytes in a row", map.cols(), 64);
  map.permute({halves, map.rows() / halves / 16, 16, map.cols() / 16, 16}, {1, 0, 3, 2, 4});
}

void aiter_shuffle_scales(IndexMap& map, bool gate_up, uint8_t fill) {
  require_multiple("AITER's scale shuffle", "rows", map.rows(), 32);
  map.pad(map.rows(), round_up(map.cols(), 8), fill);
  // A tile's two runs of 16 rows are neighbours, or one from each half.
  if (gate_up) {
    map.permute({2, map.rows() / 32, 16, map.cols() / 8, 2, 4}, {1, 3, 5, 2, 4, 0});
  } else {
    map.permute({map.rows() / 32, 2, 16, map.cols() / 8, 2, 4}, {0, 3, 5, 2, 4, 1});
  }
}

void aiter_e8m0_shuffle(IndexMap& map) {
  map.pad(round_up(map.rows(), 256), map.cols());
  aiter_shuffle_scales(map, false, 0);
}

void sglang_rocm_pad(IndexMap& map) { map.pad(map.rows(), map.cols() + 128); }

void vllm_rocm_pad(IndexMap& map, int64_t element_bytes) {
  if (map.cols() * element_bytes % 512 == 0) map.pad(map.rows(), map.cols() + 256 / element_bytes);
}

}  // namespace moecheck::layouts
