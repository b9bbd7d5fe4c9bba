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
  // The same for many values. The first argument's are replaced by the results, and each later argument's
  // start `stride` floats after those before.
  void (*many)(std::span<float> first, size_t stride);
};

// Operators are named by their sign, and a leading minus is "negate". Refuses an unknown name.
const Primitive& find_primitive(std::string_view name);

}  // namespace moecheck
