#pragma once

// Scales of groups between their plain form, [..., rows, groups], and a ScaleLayout.

#include "reference/core/tensor.h"
#include "reference/layer/packing.h"

namespace moecheck {

TensorType laid_out_type(TensorType plain, ScaleLayout layout);
// Packing keeps only the exponent of a float32 scale.
Tensor lay_out_scales(const Tensor& plain, ScaleLayout layout);
Tensor plain_scales(const Tensor& laid_out, ScaleLayout layout, const TensorType& plain);

}  // namespace moecheck
