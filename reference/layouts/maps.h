// The index maps that libraries use. Each adds its steps to `map`, for every matrix on the last two axes, and
// refuses a shape that it cannot take. A comment that starts with a name gives the upstream function.
#pragma once

#include "reference/layouts/index_map.h"

namespace moecheck::layouts {

void swap_halves(IndexMap& map);
// reorder_rows_for_gated_act_gemm. The first half lands on even rows.
void interleave_halves(IndexMap& map);
void deinterleave_halves(IndexMap& map);
void transpose(IndexMap& map);

// shuffle_matrix_a. [R/B, 8, B/8, C] becomes [R/B, B/8, 8, C], with B = 32 if 128 divides the tile, else 16.
void trtllm_shuffle_rows(IndexMap& map, int64_t tile_m);
// block_scale_interleave. It makes tiles of `tile_rows` (128 or 8) by 4 scales, and pads with zeros.
void swizzle_scales(IndexMap& map, int64_t tile_rows = 128);
// shuffle_matrix_sf_a. It shuffles the rows, and then swizzles.
void trtllm_shuffle_scales(IndexMap& map, int64_t tile_m);
// convert_to_block_layout. [M, K] becomes [K / block, M, block].
void block_major_k(IndexMap& map, int64_t block);

// shuffle_weight. It makes tiles of 16 rows by `run` elements, which is 16 bytes unless they are INT4.
void aiter_shuffle_weight(IndexMap& map, int64_t run);
// shuffle_weight_a16w4, on bytes. With `gate_up`, the halves alternate in runs of 16 rows.
void aiter_shuffle_weight_a16w4(IndexMap& map, bool gate_up);
// shuffle_scale_a16w4. It pads the columns to a multiple of 8 with `fill`.
void aiter_shuffle_scales(IndexMap& map, bool gate_up, uint8_t fill);
// e8m0_shuffle. It first pads the rows to a multiple of 256, with zeros where upstream leaves the padding
// uninitialized.
void aiter_e8m0_shuffle(IndexMap& map);

void sglang_rocm_pad(IndexMap& map);
void vllm_rocm_pad(IndexMap& map, int64_t element_bytes);

inline constexpr uint8_t kE8m0One = 0x7F;

}  // namespace moecheck::layouts
