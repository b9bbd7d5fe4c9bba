// One rank's part of a whole layer.
#pragma once

#include "reference/ops/problem.h"

namespace moecheck {

// I32 [experts]: each expert's index on that rank, or -1.
Tensor make_expert_map(int64_t experts, Rank ep, Placement placement);

// The `count` intermediate channels from `begin`, of `total`, that a rank holds. Those past `total` are
// padding.
struct ChannelCut {
  int64_t total = 0;
  int64_t begin = 0;
  int64_t count = 0;
};

// Equal shares, as vLLM cuts. With `pad_to`, as SGLang's TRT-LLM backend does: each share is rounded up to a
// multiple of it, so the padding falls on the last ranks.
ChannelCut equal_cut(int64_t channels, Rank tp, int64_t pad_to = 0);
// Whole groups of channels, as vLLM cuts gpt-oss: the last ranks may get fewer.
ChannelCut whole_group_cut(int64_t channels, Rank tp, int64_t group);

// How channels lie along one axis of a tensor.
struct ChannelAxis {
  int axis = 0;           // negative: from the last
  int64_t per_entry = 1;  // channels in one entry: 2 for packed codes, a block's size for its scale
  int64_t runs = 1;       // 2: all of gate, then all of up
  int64_t entries = 1;    // 2: gate and up alternate
};

// A copy of the cut's part of `tensor`, with zeros for padding. Refuses a cut that splits an entry.
Tensor cut_channels(const Tensor& tensor, const ChannelCut& cut, const ChannelAxis& along);

// An unsharded `moe_layer` problem as that rank gets it. Experts are cut only when they are asked for. The
// ranks' results sum to the whole layer's. Refuses sizes that do not divide, or that split a scale block.
Problem shard_layer(const Problem& whole, Rank tp, Rank ep, Placement placement = Placement::Linear);

}  // namespace moecheck
