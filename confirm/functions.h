// Compares the approximate functions of a device with the reference's.
#pragma once

#include <span>
#include <string_view>

#include "confirm/device.h"
#include "confirm/effort.h"
#include "confirm/finding.h"
#include "reference/formats/format.h"

namespace moecheck::confirm {

struct FunctionModel {
  std::string_view name;
  Function function;
  float (*scalar)(float x, float y);
  void (*vectorized)(std::span<float>) = nullptr;  // with it, every input can be tried
  const Format* format = &kF32;
  int lowest_capability = 80;
};

std::span<const FunctionModel> function_models();

// Any NaN agrees with any NaN.
Finding compare_function(Device& device, const FunctionModel& model, const Effort& effort);

}  // namespace moecheck::confirm
