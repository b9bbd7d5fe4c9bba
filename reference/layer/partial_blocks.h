// Block FP8 where a tensor-parallel shard is not whole blocks.
#pragma once

#include "reference/ops/problem.h"

namespace moecheck {

enum class PartialBlocks : uint8_t {
  None,    // there are none
  Refine,  // each scale is repeated over smaller blocks, which the activations' groups follow
  Pad,     // each rank gets whole blocks, and the last ones get zeros
};
inline constexpr EnumNames<PartialBlocks, 3> kPartialBlocksNames{"partial_blocks", {"none", "refine", "pad"}};

// One kind of expert, routed or shared, before it is sharded.
struct ExpertWidths {
  Quantization weights;
  int64_t hidden = 0;
  int64_t intermediate = 0;
};

// Whether the layer is whole blocks that equal shards would split.
bool splits_blocks(const ExpertWidths& expert, int64_t ranks);
// What vLLM does unless a kernel is named: it refines if the blocks then stay large enough.
PartialBlocks usual_partial_blocks(std::span<const ExpertWidths> experts, int64_t ranks);
PartialBlocks usual_partial_blocks(const Problem& whole, int64_t ranks);
// Refuses blocks that are too small to be refined.
void check_refinement(std::span<const ExpertWidths> experts, int64_t ranks);

// An unsharded layer with the same weights, which shard_layer() can cut for so many ranks.
Problem with_whole_blocks(Problem whole, int64_t ranks, PartialBlocks way);

}  // namespace moecheck
