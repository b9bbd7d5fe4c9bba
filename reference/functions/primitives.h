// The operators and functions that a formula may use.
#pragma once

#include <span>
#include <string_view>

namespace moecheck {

struct Primitive {
  std::string_view name;
  int arity;
  // Reads `arity` arguments.
  float (*scalar)(const float* arguments);
  // Applies the function to many values. The results replace those of the first argument, and each later
  // argument's values start `stride` floats after those before.
  void (*many)(std::span<float> first, size_t stride);
};

// Operators are named by their sign, and a leading minus is "negate". Refuses an unknown name.
const Primitive& find_primitive(std::string_view name);

}  // namespace moecheck
