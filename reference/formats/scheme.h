#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reference/core/params.h"
#include "reference/formats/format.h"

namespace moecheck {

inline constexpr int64_t kWholeAxis = 0;

// What a matrix is stored as. How values get there is a Quantizer's business.
struct Quantization {
  const Format* element = &kBf16;
  const Format* scale = nullptr;  // null: unscaled
  int64_t block_rows = 1;         // what one scale covers
  int64_t block_cols = kWholeAxis;
  bool global_scale = false;  // one more fp32 scale over the whole matrix
  bool zero_point = false;

  bool scaled() const { return scale != nullptr; }
  bool per_tensor() const { return scaled() && block_rows == kWholeAxis; }
  bool blocked() const { return scaled() && block_cols != kWholeAxis; }  // scales vary along a row
  // Only these take `x_scale` and `act_scale`.
  bool takes_static_scale() const { return per_tensor() || global_scale; }
  bool has_fnuz_form() const { return element == &kE4m3 && scale == &kF32; }
  bool operator==(const Quantization&) const = default;
};

// The number formats of a layer's weights and activations.
struct Scheme {
  std::string_view name;
  const Format* dtype = &kBf16;  // of x and out
  bool fnuz = false;
  Quantization weights;
  Quantization activations;

  bool operator==(const Scheme&) const = default;
};

struct SchemeOptions {
  const Format* dtype = nullptr;  // null: bf16, or what the scheme fixes
  bool fnuz = false;
  int64_t group_size = 0;  // int4_a16 only; 0: 128
};

std::vector<std::string> scheme_names();
// The suffix "_fnuz" on an fp8 scheme's name sets `fnuz`.
Scheme find_scheme(std::string_view name, SchemeOptions options = {});
// The name that finds it, such as "fp8_block_fnuz".
std::string scheme_label(const Scheme& scheme);

// The parameters "scheme", "dtype", "fnuz" and "group_size".
Scheme scheme_from_params(const Params& params);
Params to_params(const Scheme& scheme);

}  // namespace moecheck
