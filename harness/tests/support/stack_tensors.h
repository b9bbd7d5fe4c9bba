#pragma once

#include <vector>

#include "reference/core/tensor.h"

namespace moecheck {

// Tensors of one type and shape, along a new first axis. Refuses any others.
Tensor stack_tensors(const std::vector<Tensor>& parts);

}  // namespace moecheck
