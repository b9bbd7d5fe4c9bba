// INT4 weights as compressed-tensors, GPTQ and AWQ pack them into 32-bit words.
#pragma once

#include "cases/checkpoints/linear.h"

namespace moecheck {

// Refuses tensors that are not as `format` declares them, and values that int4_a16 cannot hold exactly.
Linear find_int4_linear(WeightFiles& files, const std::string& module, int64_t rows, int64_t cols,
                        const LinearFormat& format, const Format& dtype);

// In the types of docs/ops.md.
Tensor read_int4_codes(const Linear& linear);
Tensor read_int4_scale(const Linear& linear);

}  // namespace moecheck
