#include "reference/layer/packing.h"

#include "reference/core/error.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {

Params to_params(const Packing& packing) {
  Params params;
  if (packing.grouped()) params.set("rows", kRowFormNames.name(packing.rows));
  if (packing.rows == RowForm::Masked) params.set("expected_rows", packing.expected_rows);
  if (packing.rows == RowForm::Contiguous) params.set("alignment", packing.alignment);
  if (packing.scales != ScaleLayout::Rows) params.set("scale_layout", kScaleLayoutNames.name(packing.scales));
  return params;
}

int64_t read_alignment(const Params& params) {
  constexpr int64_t kLargestAlignment = 4096;
  const int64_t alignment = params.integer("alignment", kUsualAlignment);
  if (alignment < 1 || alignment > kLargestAlignment)
    refuse("alignment must be from 1 to {}, not {}", kLargestAlignment, alignment);
  return alignment;
}

Packing packing_from_params(const Params& params) {
  const Packing packing{kRowFormNames.parse(params.text("rows", "tokens")), read_alignment(params),
                        params.integer("expected_rows", 1),
                        kScaleLayoutNames.parse(params.text("scale_layout", "rows"))};
  if (packing.expected_rows < 1) refuse("expected_rows must be at least 1, not {}", packing.expected_rows);
  return packing;
}

bool has_scale_layout(const Quantization& activations, ScaleLayout layout) {
  if (layout == ScaleLayout::Rows) return true;
  return activations.blocked() && (layout == ScaleLayout::Columns || activations.scale != &kE4m3);
}

void check_scale_layout(const Scheme& scheme, ScaleLayout layout) {
  if (has_scale_layout(scheme.activations, layout)) return;
  refuse("scheme {} has no scale_layout={}; fp8_block and mxfp8 do", scheme.name,
         kScaleLayoutNames.name(layout));
}

std::string quantizer_for_layout(const Quantization& activations, ScaleLayout layout, bool has_static_scale) {
  if (layout == ScaleLayout::Packed && activations.scale == &kF32) return "deepgemm_ue8m0";
  return default_activation_quantizer(activations, has_static_scale);
}

}  // namespace moecheck
