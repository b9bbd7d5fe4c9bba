// An op as a library's user asks for it: loosely specified, and checked here.
#pragma once

#include "reference/core/params.h"
#include "reference/core/tensor.h"
#include "reference/ops/problem.h"

namespace moecheck {

// Works like read_problem(), but refuses a parameter that nothing reads.
Problem read_request(const Params& params, const TensorMap& tensors);

// Takes and gives tensors as a kernel does. `params` names the op, and may ask for a layer's "stages". Sizes
// are read from the tensors, and a mistyped parameter is refused. `profile` is as a backend declares one.
TensorMap run_request(const Params& params, const TensorMap& tensors, const Params& profile);

}  // namespace moecheck
