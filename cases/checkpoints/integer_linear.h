// Linears of integers that are packed into words, or that have a scale for each group.
#pragma once

#include "cases/checkpoints/linear.h"

namespace moecheck {

// Whether `module` is one. Their tensors cannot tell the packer, so this goes by what is declared.
bool is_integer_linear(WeightFiles& files, const std::string& module, int64_t cols,
                       const LinearFormat& declared);
// `dtype` is the layer's.
Linear find_integer_linear(WeightFiles& files, const std::string& module, int64_t rows, int64_t cols,
                           const LinearFormat& format, const Format& dtype);

Tensor read_integer_codes(const Linear& linear);
Tensor read_integer_scale(const Linear& linear);

}  // namespace moecheck
