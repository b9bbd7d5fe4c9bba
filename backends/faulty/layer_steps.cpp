// The model kernel's layer. As in vLLM, tokens go in chunks, and each route's result waits in the workspace.

#include <algorithm>

#include "backends/faulty/steps.h"
#include "reference/formats/convert.h"

namespace moecheck::faulty {
namespace {

void sum_from_workspace(const Steps& steps, const Routing& routing, int64_t token, int64_t row,
                        std::span<Term> slots) {
  const Call& call = steps.call;
  const size_t width = call.layer.hidden;
  const std::span<float> memory =
      call.surroundings.workspace.subspan(row * slots.size() * width, slots.size() * width);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots[slot].values.size() != width) continue;
    const std::span<float> stored = memory.subspan(slot * width, width);
    std::ranges::copy(slots[slot].values, stored.begin());
    slots[slot].values = stored;
  }
  const int64_t top_k = call.layer.top_k;
  if (steps.fault.sum != nullptr)
    steps.fault.sum(call,
                    {token, slots, routing.weights.values<float>().subspan(token * top_k, top_k), memory});
}

}  // namespace

Tensor run_layer_steps(const Steps& steps) {
  const Call& call = steps.call;
  const Fault& fault = steps.fault;
  const Routing routing = steps.route();
  LayerHooks hooks{.chunk_tokens = call.chunk_tokens()};
  if (fault.dispatch != nullptr) hooks.dispatch = std::bind_front(fault.dispatch, std::cref(call));
  if (fault.load != nullptr) hooks.load = std::bind_front(fault.load, std::cref(call));
  hooks.quantize = [&](Half half, const Tensor& rows, const InputQuantizer& quantizer) {
    return steps.quantize({half, rows, quantizer});
  };
  hooks.multiply = std::bind_front(&Steps::multiply, &steps);
  hooks.activate = [&](const ExpertRoutes& routes, std::span<float> z) {
    return to_floats(steps.activate(routes.shared() ? call.shared_activation : call.activation,
                                    *call.scheme.dtype, z, routes.size()));
  };
  hooks.before_sum = std::bind_front(sum_from_workspace, std::cref(steps), std::cref(routing));

  Problem as_understood = call.problem;
  as_understood.op = call.layer;
  Profile profile = call.profile;
  profile.epilogue = {EpilogueStep::Bias, EpilogueStep::RouterWeight};
  return run_layer(as_understood, profile,
                   {.routing = routing,
                    .tokens = call.surroundings.tokens,
                    .hooks = hooks,
                    .quantized_x = call.quantized_x})
      .at("out");
}

}  // namespace moecheck::faulty
