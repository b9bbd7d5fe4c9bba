// What loaders do when a checkpoint is run in another scheme than its own.
#pragma once

#include "reference/ops/problem.h"

namespace moecheck {

// The layer in the scheme `target`. 16-bit weights are quantized, expert by expert as they are asked for, and
// e4m3fn ones are normalized to fnuz. Refuses any other change of weights, and names the schemes that would
// do.
Problem convert_layer(const Problem& layer, const Scheme& target);

// The layer with its shared expert as one more route. If that is stored in another scheme than the routed
// experts, it is requantized through bf16: DeepSeek-V4's from block FP8 to MXFP4.
Problem fuse_shared_expert(const Problem& layer);

}  // namespace moecheck
