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
  bool global_per_row = false;  // each row has a global scale of its own, from its own values

  bool scaled() const { return scale != nullptr; }
  bool per_tensor() const { return scaled() && block_rows == kWholeAxis; }
  bool blocked() const { return scaled() && block_cols != kWholeAxis; }  // scales vary along a row
  // Whether this quantization can take `x_scale` and `act_scale`.
  bool takes_static_scale() const { return per_tensor() || (global_scale && !global_per_row); }
  bool has_fnuz_form() const { return element == &kE4m3 && scale == &kF32; }
  // MX formats and NVFP4, whose scales have 8 bits, fix the size of their groups.
  bool takes_group_size() const { return blocked() && scale->bits > 8; }
  bool operator==(const Quantization&) const = default;
};

// The number formats of a layer's weights and activations.
struct Scheme {
  std::string_view name;
  const Format* dtype = &kBf16;  // of x and out
  bool fnuz = false;
  Quantization weights;
  Quantization activations;

  bool has_fnuz_form() const;
  // 0 if neither side has a choice.
  int64_t group_size() const;
  bool operator==(const Scheme&) const = default;
};

struct SchemeOptions {
  const Format* dtype = nullptr;  // null: bf16, or what the scheme fixes
  bool fnuz = false;
  int64_t group_size = 0;  // of each side that takes one; 0: 128
};

// The schemes that every backend is sent. Any other is a feature.
std::vector<std::string> standard_scheme_names();
// The standard schemes, and the other pairs of formats that kernels ship.
std::vector<std::string> scheme_names();
// Every pair of a format of weights and one of activations.
std::vector<std::string> all_scheme_names();

// Any scheme is also found as WEIGHTS_ACTIVATIONS. The suffix "_fnuz" sets `fnuz`.
Scheme find_scheme(std::string_view name, SchemeOptions options = {});
bool is_scheme_name(std::string_view name);
// The two parts of such a name.
std::string_view weight_format_name(const Scheme& scheme);
std::string_view activation_format_name(const Scheme& scheme);
// The same scheme with other groups.
Scheme with_group_size(const Scheme& scheme, int64_t group_size);
// The features that a backend must declare to get this scheme.
std::vector<std::string> features_of(const Scheme& scheme);
inline constexpr const char* kGroupSizeFeature = "group_size";
// The name that finds it, such as "fp8_block_fnuz".
std::string scheme_label(const Scheme& scheme);

// The parameters "scheme", "dtype", "fnuz" and "group_size".
Scheme scheme_from_params(const Params& params);
Params to_params(const Scheme& scheme);

}  // namespace moecheck
