// The op moe_layer. Intermediates have a row for each route, in the order of tokens and slots; only indices
// are sorted.
#include "ops.h"

namespace hip_backend {
namespace {

enum class WeightOn : uint8_t { Output, Gemm1, Input };

WeightOn read_weight_on(const Call& call) {
  return call.option<WeightOn>(
      "weight_on", {{"output", WeightOn::Output}, {"gemm1", WeightOn::Gemm1}, {"input", WeightOn::Input}});
}

// Rows without a route are never written, so they start as zeros.
float* cleared_stage(const Queue& queue, const char* name) {
  const DLTensor* stage = moecheck_output(&queue.call().abi(), name);
  if (stage == nullptr) return nullptr;
  queue.clear(stage->data, byte_count(*stage));
  return static_cast<float*>(stage->data);
}

Rows add_product(Queue& queue, Gemm gemm) {
  const int columns = gemm.weights.order.results();
  gemm.outputs.pitch = round_up(columns, 2 * kSide);
  gemm.outputs.values = queue.take<uint16_t>(int64_t{gemm.routes.count} * gemm.outputs.pitch);
  queue.add(gemm);
  return {gemm.outputs.values, gemm.routes.count, gemm.outputs.pitch, columns, gemm.dtype};
}

Activation activation_of(const Queue& queue, const Scheme& scheme) {
  return queue.device().activation({queue.call(), scheme.dtype});
}

// Returns each route's weighted result.
Rows add_routed_experts(Queue& queue, const Weights& weights, const Rows& x, const Routes& routes,
                        const Schedule& schedule) {
  const Call& call = queue.call();
  const Scheme& scheme = weights["w13"].scheme();
  const WeightOn weight_on = read_weight_on(call);
  const bool weighs_input = weight_on == WeightOn::Input;
  const TokenMatrix input =
      add_tokens(queue, scheme, "x_scale", {x, weighs_input ? routes : plain_routes(x.count), weighs_input},
                 find_plain_codes(call, scheme, x.columns, "x_q", "x_q_scale"));
  queue.mark("x_q");

  Gemm first = make_gemm(queue, weights["w13"], input, routes, schedule);
  first.routes_per_row = weighs_input ? 1 : routes.slots;
  first.weigh_routed = weight_on == WeightOn::Gemm1;
  first.activation = activation_of(queue, scheme);
  first.outputs = {.rounded = cleared_stage(queue, "gemm1"), .activated = cleared_stage(queue, "act")};
  const Rows h = add_product(queue, first);
  queue.mark("gemm1");

  const TokenMatrix hidden = add_tokens(queue, scheme, "act_scale", {h, routes},
                                        find_plain_codes(call, scheme, h.columns, "act_q", "act_q_scale"));
  queue.mark("act_q");

  Gemm second = make_gemm(queue, weights["w2"], hidden, routes, schedule);
  second.weigh_routed = weight_on == WeightOn::Output;
  second.weigh_shared = true;
  second.outputs = {.unweighted = cleared_stage(queue, "gemm2"), .rounded = cleared_stage(queue, "weighted")};
  const Rows y = add_product(queue, second);
  queue.mark("gemm2");
  return y;
}

// Its gate, if it has one, takes the place of the router weight.
Rows add_separate_expert(Queue& queue, const Weights& weights, const Rows& x, float* gates) {
  const Scheme& scheme = weights["shared_w13"].scheme();
  Routes routes = plain_routes(x.count);
  routes.weights = gates;
  const Schedule schedule = plain_schedule(queue, routes.count);
  Gemm first = make_gemm(queue, weights["shared_w13"], add_tokens(queue, scheme, "x_scale", {x, routes}),
                         routes, schedule);
  first.activation = activation_of(queue, scheme);
  const TokenMatrix hidden = add_tokens(queue, scheme, "act_scale", {add_product(queue, first), routes});
  Gemm second = make_gemm(queue, weights["shared_w2"], hidden, routes, schedule);
  second.weigh_routed = gates != nullptr;
  const Rows y = add_product(queue, second);
  queue.mark("shared");
  return y;
}

float* add_shared_gates(Queue& queue, const Rows& x) {
  if (!queue.call().has("shared_gate")) return nullptr;
  auto* gates = queue.take<float>(x.count);
  queue.add(GateSharedExpert{x, queue.call().rows("shared_gate"), gates});
  return gates;
}

ResolveRoutes add_routes(Queue& queue, int experts, const float* shared_gates) {
  const Call& call = queue.call();
  ResolveRoutes resolve{
      .expert_map = call.input<int32_t>("expert_map"),
      .global_experts = call.has("expert_map") ? call.size("expert_map", 0) : call.size("w13", 0),
      .shared_gates = shared_gates,
      .ep_size = static_cast<int>(call.integer("ep_size", 1)),
      .ep_rank = static_cast<int>(call.integer("ep_rank", 0))};
  if (call.has("topk_ids")) {
    const DLTensor& ids = call.tensor("topk_ids");
    resolve.ids = ids.data;
    resolve.wide_ids = ids.dtype.bits == 64;
    resolve.ids_pitch = ids.strides[0];
    resolve.weights = call.rows("topk_weights");
  } else {
    const ChooseExperts choice = add_router(queue);
    require(choice.rules.appended == 0, "a layer takes no routing.n_shared");
    resolve.ids = choice.ids;
    resolve.ids_pitch = choice.rules.top_k;
    resolve.weights = {choice.weights, choice.logits.count, choice.rules.top_k, choice.rules.top_k};
    queue.mark("routing");
  }
  const int top_k = resolve.weights.columns;
  const int slots = top_k + experts - call.size("w13", 0);
  const int64_t count = resolve.weights.count * slots;
  require(top_k > 0 && resolve.ep_size > 0, "top_k and ep_size must be above 0");
  require(count <= int64_t{1} << 30, "more than 2^30 routes");
  resolve.routes = {static_cast<int>(count), slots, top_k, queue.take<int32_t>(count),
                    queue.take<float>(count)};
  resolve.tally = {experts, queue.take_zeroed<int32_t>(experts), queue.take<int32_t>(count)};
  queue.add(resolve);
  return resolve;
}

}  // namespace

void add_layer(Queue& queue, const Weights& weights) {
  const Call& call = queue.call();
  const Rows x = call.rows("x");
  if (x.count == 0) return;
  float* shared_gates = add_shared_gates(queue, x);
  const ResolveRoutes resolved = add_routes(queue, weights["w13"].experts(), shared_gates);
  const Schedule schedule = add_sort(queue, resolved.routes, resolved.tally);
  queue.mark("sort");
  const Rows routed = add_routed_experts(queue, weights, x, resolved.routes, schedule);
  const Rows shared =
      weights.has("shared_w13") ? add_separate_expert(queue, weights, x, shared_gates) : Rows{};
  require(!call.flag("unsummed") || !call.has("shared_w13"),
          "an unsummed output has no place for a shared expert");
  queue.add(Combine{resolved.routes, routed, shared, call.flag("unsummed"), call.output<uint16_t>("out")});
  queue.mark("out");
}

std::string layer_stages(const Call& call) {
  std::string stages = "gemm1,act,gemm2,weighted";
  if (!call.has("topk_ids")) stages += ",topk_ids,topk_weights";
  if (call.has("router_weight")) stages += ",logits";
  if (read_scheme(call).quantizer == Quantizer::None || call.size("x", 0) == 0) return stages;
  if (read_weight_on(call) != WeightOn::Input) stages += ",x_q,x_q_scale";
  return stages + ",act_q,act_q_scale";
}

bool is_batch_invariant(const Call& call) {
  const auto is_dynamic = [&](const Scheme& scheme, const char* scale) {
    return scheme.quantizer_for(call, scale) == Quantizer::Fp8Tensor;
  };
  if (call.op() == "quantize") return !is_dynamic(read_scheme(call), "x_scale");
  if (call.op() != "moe_layer") return true;
  for (const Scheme& scheme : {read_scheme(call), read_shared_scheme(call)}) {
    if (is_dynamic(scheme, "x_scale") || is_dynamic(scheme, "act_scale")) return false;
  }
  return true;
}

}  // namespace hip_backend
