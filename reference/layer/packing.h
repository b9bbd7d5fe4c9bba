#pragma once

// How rows and their scales lie in the tensors that a kernel is given (docs/expert-parallel.md).

#include "reference/core/names.h"
#include "reference/core/params.h"
#include "reference/formats/scheme.h"

namespace moecheck {

enum class RowForm : uint8_t { Tokens, Masked, Contiguous };
inline constexpr EnumNames<RowForm, 3> kRowFormNames{"rows", {"tokens", "masked", "contiguous"}};

enum class ScaleLayout : uint8_t { Rows, Columns, Packed };
inline constexpr EnumNames<ScaleLayout, 3> kScaleLayoutNames{"scale_layout", {"rows", "columns", "packed"}};

inline constexpr int64_t kUsualAlignment = 128;

struct Packing {
  RowForm rows = RowForm::Tokens;
  int64_t alignment = kUsualAlignment;  // of each expert's contiguous rows
  int64_t expected_rows = 1;            // of a masked expert: a hint
  ScaleLayout scales = ScaleLayout::Rows;

  bool grouped() const { return rows != RowForm::Tokens; }
  bool operator==(const Packing&) const = default;
};

// Writes only the options that are in use.
Params to_params(const Packing& packing);
Packing packing_from_params(const Params& params);
int64_t read_alignment(const Params& params);

bool has_scale_layout(const Quantization& activations, ScaleLayout layout);
void check_scale_layout(const Scheme& scheme, ScaleLayout layout);

// The quantizer that makes scales of this layout where nobody names one.
std::string quantizer_for_layout(const Quantization& activations, ScaleLayout layout, bool has_static_scale);

}  // namespace moecheck
