#pragma once

#include "harness/backend/worker/device.h"

namespace moecheck {

// Throws Refusal unless the device's copies bring bytes back, and its comparisons see a byte that differs. A
// pass rests on these services, and they are the backend's own code.
void try_services(const PluginDevice& device);

}  // namespace moecheck
