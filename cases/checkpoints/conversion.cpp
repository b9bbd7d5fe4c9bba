#include "cases/checkpoints/conversion.h"

#include "cases/checkpoints/stored_experts.h"
#include "reference/core/error.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/weight_preparation.h"

namespace moecheck {
namespace {

Quantization in_fnuz(Quantization weights) {
  weights.element = &kE4m3Fnuz;
  return weights;
}

Matrix convert_matrix(const Matrix& weight, const Quantization& from, const Quantization& to) {
  if (!from.scaled()) return quantize(weight.codes, to, default_weight_quantizer(to));
  return from.has_fnuz_form() && to == in_fnuz(from) ? to_fnuz(weight) : requantize_through_bf16(weight, to);
}

// `tensors` with PREFIXw13 and PREFIXw2 in another Quantization.
TensorMap convert_mlp(TensorMap tensors, const std::string& prefix, const Quantization& from,
                      const Quantization& to, bool gated) {
  if (from == to) return tensors;
  const int64_t hidden = require_tensor(tensors, prefix + "w2").dim(0);
  const int64_t width = require_tensor(tensors, prefix + "w13").dim(0) / (gated ? 2 : 1);
  for (const auto& [name, cols] : {std::pair(prefix + "w13", hidden), std::pair(prefix + "w2", width)}) {
    const Matrix converted = convert_matrix(read_matrix(tensors, name, from, cols), from, to);
    const bool halves = from.per_tensor() && to.per_tensor() && tensors.at(name + "_scale").size() == 2;
    for (const char* suffix : {"", "_scale", "_scale2"}) tensors.erase(name + suffix);
    tensors.merge(write_weight(converted, name, to, halves));
  }
  return tensors;
}

bool lacks_scales(const Problem& layer, const Scheme& to) {
  return to.activations.global_scale && to.activations.takes_static_scale() && !layer.find("x_scale");
}

bool can_convert(const Problem& layer, const Scheme& to) {
  const Scheme& from = layer_spec(layer).scheme;
  if (lacks_scales(layer, to)) return false;
  if (!from.weights.scaled()) return true;
  return to.weights == from.weights || (from.weights.has_fnuz_form() && to.weights == in_fnuz(from.weights));
}

[[noreturn]] void refuse_conversion(const Problem& layer, const Scheme& to) {
  const Scheme& from = layer_spec(layer).scheme;
  std::vector<std::string> possible;
  for (const std::string& name : scheme_names()) {
    const Scheme scheme = find_scheme(name);
    const bool same_weights = weight_format_name(scheme) == weight_format_name(from);
    if (lacks_scales(layer, scheme) || (from.weights.scaled() && !same_weights)) continue;
    possible.push_back(name);
    if (scheme.weights.has_fnuz_form()) possible.push_back(name + "_fnuz");
  }
  const std::string cause =
      !lacks_scales(layer, to)
          ? fmt::format("its weights are already quantized as {}, and only 16-bit ones can become {}",
                        from.name, to.name)
          : fmt::format("{} needs static input scales, which this checkpoint does not have", to.name);
  refuse("{}; --scheme can be {}", cause, join(possible, ", "));
}

void check_whole_blocks(const Scheme& scheme, int64_t size, std::string_view what) {
  if (scheme.weights.blocked() && size % scheme.weights.block_cols != 0) {
    refuse("{} needs {} to be a multiple of {}, and {} is not; try a scheme with smaller blocks, or none",
           scheme.name, what, scheme.weights.block_cols, size);
  }
}

std::shared_ptr<const ExpertStore> convert_experts(const std::shared_ptr<const ExpertStore>& experts,
                                                   const LayerSpec& spec, const Scheme& target) {
  const Quantization& from = spec.scheme.weights;
  TensorTypes types = experts->types();
  if (!from.scaled()) {
    check_whole_blocks(target, spec.hidden, "the hidden size");
    check_whole_blocks(target, spec.intermediate, "the intermediate size");
    for (const auto& [name, type] :
         expert_types(target.weights, spec.hidden, spec.intermediate, spec.activation.gated))
      types[name] = type;
  }
  return computed_experts(experts->count(), types,
                          [experts, from, to = target.weights, gated = spec.activation.gated](int64_t index) {
                            return convert_mlp(experts->expert(index), "", from, to, gated);
                          });
}

// A shared expert follows the routed ones if it is stored as they are. Any other keeps its own scheme.
Scheme converted_shared_scheme(const LayerSpec& spec, const Scheme& target) {
  const Scheme& shared = *spec.shared_scheme;
  if (shared.weights == spec.scheme.weights) return target;
  return find_scheme(shared.weights.scaled() ? shared.name : target.dtype->name,
                     {.dtype = target.dtype,
                      .fnuz = target.fnuz && shared.has_fnuz_form(),
                      .group_size = shared.group_size()});
}

void convert_other_tensors(Problem& layer, const Scheme& target) {
  layer.inputs["x"] = as_format(layer.inputs.at("x"), *target.dtype);
  for (auto& [name, tensor] : layer.weights) {
    if (name == "shared_gate" || name.starts_with("latent_") ||
        (name == "router_weight" && tensor.dtype() != DType::F32)) {
      tensor = as_format(tensor, *target.dtype);
    }
    if (target.fnuz && (name == "x_scale" || name == "act_scale")) tensor = fnuz_scales(tensor);
  }
}

}  // namespace

Problem convert_layer(const Problem& layer, const Scheme& target) {
  LayerSpec spec = layer_spec(layer);
  if (target == spec.scheme) return layer;
  if (!can_convert(layer, target)) refuse_conversion(layer, target);
  Problem converted = layer;
  converted.experts = convert_experts(layer.experts, spec, target);
  if (spec.shared_scheme) {
    const Scheme shared = converted_shared_scheme(spec, target);
    converted.weights = convert_mlp(layer.weights, "shared_", spec.shared_scheme->weights, shared.weights,
                                    spec.activation.gated);
    spec.shared_scheme = shared;
  }
  convert_other_tensors(converted, target);
  spec.scheme = target;
  converted.op = spec;
  return converted;
}

Problem fuse_shared_expert(const Problem& layer) {
  LayerSpec spec = layer_spec(layer);
  if (!spec.shared_scheme) refuse("this layer has no shared expert to fuse");
  if (spec.latent) refuse("a shared expert cannot be fused with latent experts; leave it separate");
  if (layer.find("shared_gate")) refuse("a gated shared expert cannot be fused; leave it separate");
  if (const int64_t width = layer.find("shared_w13").dim(0) / (spec.activation.gated ? 2 : 1);
      width != spec.intermediate) {
    refuse(
        "a fused shared expert must be as wide as the routed ones, {}, and this one is {}; leave it separate",
        spec.intermediate, width);
  }
  Problem fused = layer;
  fused.weights = convert_mlp(layer.weights, "shared_", spec.shared_scheme->weights, spec.scheme.weights,
                              spec.activation.gated);
  spec.shared_scheme = spec.scheme;
  spec.shared_fused = true;
  check_options(spec);
  fused.op = spec;
  return fused;
}

}  // namespace moecheck
