#include "reference/layer/sender.h"

namespace moecheck {
namespace {

constexpr const char* kDeepEp = "deepep";

}  // namespace

InputQuantizer dispatch_quantizer(const Profile& profile) {
  return input_quantizer(find_scheme("fp8_block"),
                         profile.dispatch_quant.empty() ? kDeepEp : profile.dispatch_quant);
}

std::optional<InputQuantizer> given_x_quantizer(const Problem& problem, const Profile& profile) {
  const LayerSpec& spec = layer_spec(problem);
  const Quantization& target = spec.scheme.activations;
  if (spec.dispatch == Dispatch::Fp8) {
    InputQuantizer sender = dispatch_quantizer(profile);
    return sender.quantization == target ? std::optional(std::move(sender)) : std::nullopt;
  }
  if (!spec.quantized_x) return std::nullopt;
  const Tensor static_scale = problem.find("x_scale");
  const ScaleLayout layout = spec.packing.scales;
  const bool as_deepep = target.blocked() && target.scale == &kF32 && layout != ScaleLayout::Packed;
  return input_quantizer(
      spec.scheme,
      as_deepep ? kDeepEp : quantizer_for_layout(target, layout, static_cast<bool>(static_scale)),
      static_scale);
}

}  // namespace moecheck
