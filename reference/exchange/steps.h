#pragma once

// The steps around the experts, as ops of their own: `align`, `activation_quantize` and `combine`.

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"
#include "reference/quantize/input_quantizer.h"

namespace moecheck {

OpSpec read_align(const Params& params, const Problem& tensors);
TensorTypes align_outputs(const Problem& problem);
TensorMap run_align(const Problem& problem, const Profile& profile);
// I32 [T,K]: the index on this rank of each route's expert, or -1. `experts` counts those of all ranks.
Tensor local_ids(const Problem& problem, int64_t experts);

OpSpec read_activation_quantize(const Params& params, const Problem& tensors);
TensorTypes activation_quantize_outputs(const Problem& problem);
TensorMap run_activation_quantize(const Problem& problem, const Profile& profile);
// An empty `variant` is the default.
InputQuantizer output_quantizer(const Problem& problem, const std::string& variant);

OpSpec read_combine_op(const Params& params, const Problem& tensors);
TensorTypes combine_outputs(const Problem& problem);
TensorMap run_combine(const Problem& problem, const Profile& profile);

}  // namespace moecheck
