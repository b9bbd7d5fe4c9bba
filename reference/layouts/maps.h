// The index maps that libraries use. Each adds its steps to `map`, for every matrix on the last two axes, and
// refuses a shape that it cannot take. docs/layouts.md has the formulas and the upstream names.
#pragma once

#include "reference/layouts/index_map.h"

namespace moecheck::layouts {

void swap_halves(IndexMap& map);
void interleave_halves(IndexMap& map);  // the first half lands on even rows
void deinterleave_halves(IndexMap& map);
void transpose(IndexMap& map);

void trtllm_shuffle_rows(IndexMap& map, int64_t tile_m);
// Tiles of `tile_rows` (128 or 8) by 4 scales. Pads with zeros.
void swizzle_scales(IndexMap& map, int64_t tile_rows = 128);
void trtllm_shuffle_scales(IndexMap& map, int64_t tile_m);
// [M, K] to [K / block, M, block].
void block_major_k(IndexMap& map, int64_t block);

// Tiles of 16 rows by `run` elements; that is 16 bytes unless the elements are INT4.
void aiter_shuffle_weight(IndexMap& map, int64_t run);
// For bytes. With `gate_up`, the halves alternate in runs of 16 rows.
void aiter_shuffle_weight_a16w4(IndexMap& map, bool gate_up);
// Pads the columns to a multiple of 8 with `fill`.
void aiter_shuffle_scales(IndexMap& map, bool gate_up, uint8_t fill);
// The same after padding the rows to a multiple of 256. Upstream leaves the padding uninitialized; here it is
// 0.
void aiter_e8m0_shuffle(IndexMap& map);

void sglang_rocm_pad(IndexMap& map);
void vllm_rocm_pad(IndexMap& map, int64_t element_bytes);

inline constexpr uint8_t kE8m0One = 0x7F;

}  // namespace moecheck::layouts
