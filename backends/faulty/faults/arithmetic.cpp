// Faults in the activation, in the final sum and in how ranks share the work.
#include <limits>

#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

bool scales_routes(const Call& call) { return call.is_layer() && call.router && call.router->scale != 1; }

void scale_routes_again(const Call& call, const TokenSum& sum) {
  for (Term& term : sum.routed()) term.weight = call.router->scale;
}

void weigh_routes_again(const Call& /*call*/, const TokenSum& sum) {
  for (size_t slot = 0; slot < sum.router_weights.size(); ++slot)
    sum.slots[slot].weight = sum.router_weights[slot];
}

std::vector<float> scale_bias_too(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, {product.half, product.a, product.b, {}});
  for (int64_t m = 0; m < product.a.rows; ++m) {
    for (int64_t n = 0; n < std::ssize(product.bias); ++n)
      result[m * product.b.rows + n] += product.bias[n] * product.a.row_scale[m] * product.b.row_scale[n];
  }
  return result;
}

// Only a rank whose experts are consecutive has an offset.
void subtract_offset_again(Call& call) {
  const std::vector<int64_t> map = to_integers(call.problem.find("expert_map"));
  const int64_t held = call.problem.experts->count();
  const int64_t offset = std::ranges::find(map, 0) - map.begin();
  if (offset + held > std::ssize(map) || map[offset + held - 1] != held - 1) return;
  std::vector<int32_t> shifted(map.size(), -1);
  for (int64_t id = 2 * offset; id < std::min(2 * offset + held, std::ssize(map)); ++id)
    shifted[id] = static_cast<int32_t>(id - 2 * offset);
  call.problem.weights["expert_map"] = Tensor::from_values(DType::I32, {std::ssize(map)}, shifted);
}

}  // namespace

std::vector<Fault> activation_faults() {
  return {
      // https://github.com/vllm-project/vllm-ascend/pull/14364
      {.name = "clamp-dropped",
       .description = "routed experts ignore the activation's limit",
       .applies = [](const Call& c) { return c.activates() && c.activation.limit; },
       .configure = [](Call& c) { c.activation.limit = std::numeric_limits<float>::max(); },
       .culprit = Culprit::Activation},
      // https://github.com/ROCm/aiter/pull/4482
      {.name = "act-falls-to-silu",
       .description = "an activation that the kernel does not know runs as SiLU",
       .applies = [](const Call& c) { return c.activates() && c.activation.kind == ActivationKind::Situ; },
       .configure = [](Call& c) { c.shared_activation = c.activation = {.gated = c.activation.gated}; },
       .culprit = Culprit::Activation},
  };
}

std::vector<Fault> combine_faults() {
  return {
      // https://github.com/vllm-project/vllm/pull/45037
      {.name = "route-scale-twice",
       .description = "the routed scaling factor is applied twice",
       .applies = scales_routes,
       .sum = scale_routes_again},
      // https://github.com/vllm-project/vllm/pull/43694
      {.name = "input-weight-twice",
       .description = "the router weight multiplies both the input and the output",
       .applies = [](const Call& c) { return c.is_layer() && c.layer.weight_on != WeightOn::Output; },
       .sum = weigh_routes_again},
      // https://github.com/vllm-project/vllm/pull/31676
      {.name = "bias-before-dequant",
       .description = "the expert bias is added before dequantization, and is scaled with the sum",
       .applies =
           [](const Call& c) {
             return c.is_layer() && c.has("b13") && c.quantizes() && !c.scheme.weights.blocked();
           },
       .multiply = scale_bias_too},
  };
}

std::vector<Fault> rank_faults() {
  return {
      // https://github.com/flashinfer-ai/flashinfer/issues/3547
      {.name = "ep-offset-twice",
       .description = "the rank's first expert id is subtracted twice",
       .applies = [](const Call& c) { return c.is_layer() && c.layer.ep.index > 0 && c.has("expert_map"); },
       .configure = subtract_offset_again},
      // https://github.com/sgl-project/sglang/pull/26845
      {.name = "shared-per-rank",
       .description = "every expert-parallel rank adds the whole shared expert",
       .applies = [](const Call& c) { return c.layer.shared_fused && c.layer.ep.size > 1; },
       .configure = [](Call& c) { c.layer.ep = {}; }},
      // https://github.com/sgl-project/sglang/pull/28237
      {.name = "shared-over-route-scale",
       .description = "the fused shared expert is divided by the routed scaling factor",
       .applies = [](const Call& c) { return scales_routes(c) && c.layer.shared_fused; },
       .sum = [](const Call& c, const TokenSum& sum) { sum.slots.back().weight = 1 / c.router->scale; }},
  };
}

}  // namespace moecheck::faulty
