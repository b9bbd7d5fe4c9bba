#include "reference/quantize/input_quantizer.h"

#include "reference/formats/convert.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/variant.h"

namespace moecheck {

InputQuantizer input_quantizer(const Scheme& scheme, std::string variant, const Tensor& static_scale) {
  InputQuantizer quantizer{scheme.activations, std::move(variant)};
  if (static_scale && scheme.activations.takes_static_scale())
    quantizer.static_scale = to_floats(static_scale).at(0);
  if (quantizer.variant.empty()) {
    quantizer.variant = default_activation_quantizer(scheme.activations, quantizer.static_scale.has_value());
  }
  if (quantizer.active())
    quantizer.quantization = regrouped(scheme.activations, check_quantizer_text(quantizer.variant));
  return quantizer;
}

Matrix InputQuantizer::operator()(const Tensor& values) const {
  if (!active()) return dense_matrix(values);
  return needs_tensor_amax() ? quantize_part(values, quantization, variant, static_scale, tensor_amax)
                             : quantize(values, quantization, variant, static_scale);
}

}  // namespace moecheck
