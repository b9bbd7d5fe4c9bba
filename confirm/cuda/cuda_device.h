#pragma once

#include <memory>

#include "confirm/device.h"

namespace moecheck::confirm {

// Throws std::runtime_error if there is no such device.
std::unique_ptr<Device> open_cuda_device(int index);

}  // namespace moecheck::confirm
