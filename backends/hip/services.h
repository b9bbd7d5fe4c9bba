// What the worker drives the device with.
#pragma once

#include "device.h"

namespace hip_backend {

extern const moecheck_device kServices;

// Waits for `stop`.
double seconds_between(hipEvent_t start, hipEvent_t stop);
void put_ceilings(const Device& device, const moecheck_reply* reply);

}  // namespace hip_backend
