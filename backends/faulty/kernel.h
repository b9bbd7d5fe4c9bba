// The model kernel: all ops from the reference's parts, with a place for a fault at every step.
#pragma once

#include "backends/faulty/fault.h"

namespace moecheck::faulty {

// The op's results. A fault that does not apply to the call changes nothing. Hanging is left to the caller.
TensorMap run_kernel(const Fault& fault, Call call);

// The plain step, for faults to build on.
std::vector<float> plain_product(const Call& call, const Product& product);

}  // namespace moecheck::faulty
