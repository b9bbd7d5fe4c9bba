// The op moe_layer.
#include "errors.h"
#include "expert_pass.h"
#include "kernels/combine.h"
#include "kernels/row_kernels.h"
#include "one_token_pass.h"
#include "ops.h"
#include "schedule.h"

namespace cuda_backend {
namespace {

Replicas read_replicas(const Call& call) {
  constexpr uint32_t kHashFactor = 2654435769U;
  const bool hashed = call.choice("replica_choice", "hash", {"hash", "cycle"}) == 0;
  return {call.input<int32_t>("replica_counts"), call.input<int32_t>("replicas"), call.size("replicas", 1),
          hashed ? kHashFactor : 1};
}

Routes add_routes(Queue& queue, const PackedMatrix& w13, int tokens) {
  const Call& call = queue.call();
  Routes routes = call.has("topk_ids") ? given_routes(call, "topk_ids") : add_router(queue);
  require(call.integer("routing.n_shared", 0) == 0, "a layer takes no routing.n_shared");
  require(routes.tokens == tokens, "the routes must be those of the layer's tokens");
  routes.expert_map = call.input<int32_t>("expert_map");
  routes.local_experts = call.size("w13", 0);
  routes.experts = call.has("expert_map") ? call.size("expert_map", 0) : routes.local_experts;
  if (call.has("replicas")) {
    routes.replicas = read_replicas(call);
    routes.experts = call.size("replicas", 0);
  }
  routes.slots = routes.top_k + w13.experts() - routes.local_experts;
  routes.ep_size = static_cast<int>(call.integer("ep_size", 1));
  routes.ep_rank = static_cast<int>(call.integer("ep_rank", 0));
  // A fused shared expert is part of the sum that is scaled, and must count once.
  routes.shared_factor = 1 / call.real("routed_scale", 1);
  require(routes.top_k > 0 && routes.experts > 0 && routes.ep_size > 0,
          "top_k, experts and ep_size must be above 0");
  return routes;
}

// Null without a gate.
const float* add_shared_gate(Queue& queue, const Rows& x) {
  if (!queue.call().has("shared_gate")) return nullptr;
  auto* weights = queue.allocate<float>(x.count);
  queue.add(GateSharedExpert{x, queue.call().rows("shared_gate"), weights});
  return weights;
}

const uint16_t* add_shared_expert(Queue& queue, const PackedExperts& expert, const Rows& x,
                                  const float* gates) {
  Routes everyone = every_row(x.count);
  everyone.weights = gates;
  everyone.weights_pitch = 1;
  ExpertPass pass(queue, expert, everyone, false, false);
  return static_cast<const uint16_t*>(pass.add(pass.quantize_input(x)).data);
}

// D(matrix * row + bias) for each row.
Rows add_projection(Queue& queue, const PackedMatrix& matrix, const Rows& rows) {
  const Routes routes = every_row(rows.count);
  require_fit(routes, matrix);
  Operand operand(queue, matrix.scheme(), "", rows.count, rows.columns);
  operand.quantize(rows, routes);
  GroupedGemm gemm = schedule_gemm(queue, routes, matrix, true);
  gemm.weights = matrix.packed();
  gemm.tiles = matrix.used_tiles();
  gemm.tokens = operand.for_gemm(1);
  gemm.results = {.values = queue.allocate<uint16_t>(rows.count * matrix.results()),
                  .columns = matrix.results()};
  queue.add(gemm);
  queue.mark("latent");
  return {gemm.results.values, rows.count, matrix.results(), matrix.used_results(), rows.dtype};
}

// Takes the sum over routes back to the model's width. Returns what is left to sum: one row for each token.
Combine leave_latent(Queue& queue, const PackedMatrix& up, Combine sum) {
  const Call& call = queue.call();
  const int columns = sum.routed.columns;
  sum.out = queue.allocate<uint16_t>(int64_t{sum.routes.tokens} * columns);
  queue.add(sum);
  const Rows summed{sum.out, sum.routes.tokens, columns, columns, sum.routed.dtype};
  if (call.has("latent_norm"))
    queue.add(Normalize{summed, call.input<uint16_t>("latent_norm"), call.real("latent_eps", 0), sum.out});
  return {.routed = add_projection(queue, up, summed), .routes = every_row(summed.count)};
}

int zero_experts_here(const Call& call) {
  const bool first_rank = call.integer("tp_rank", 0) == 0 && call.integer("ep_rank", 0) == 0;
  return first_rank ? static_cast<int>(call.integer("zero_experts", 0)) : 0;
}

}  // namespace

void add_layer(Queue& queue, const Weights& weights) {
  const Call& call = queue.call();
  const PackedMatrix& w13 = weights.routed->w13;
  const bool quantized = call.flag("quantized_x", false);
  const Rows x =
      quantized ? Rows{.count = call.row_count("x_q"), .dtype = w13.scheme().dtype} : call.rows("x");
  require(x.dtype == w13.scheme().dtype, "x must have the layer's dtype");
  Routes routes = add_routes(queue, w13, static_cast<int>(x.count));
  if (x.count == 0) return;
  routes.shared_weights = add_shared_gate(queue, x);
  queue.mark("routing");

  auto* out = call.output<uint16_t>("out");
  Rows routed;
  if (OneTokenPass::suits(queue, weights, routes)) {
    OneTokenPass pass(queue, *weights.routed, routes, x);
    const bool is_plain_sum =
        !call.flag("unsummed", false) && !weights.shared && zero_experts_here(call) == 0;
    if (is_plain_sum && pass.can_sum()) return pass.add_sum(out, call.real("routed_scale", 1));
    routed = pass.add_routes();
  } else {
    ExpertPass pass(queue, *weights.routed, routes, true, call.has("topk_ids") && !call.has("shared_gate"));
    routed = pass.add(
        quantized
            ? pass.take_quantized_input()
            : pass.quantize_input(weights.latent_down ? add_projection(queue, *weights.latent_down, x) : x));
  }
  if (call.flag("unsummed", false)) {
    require(!call.has("shared_w13"), "an unsummed output has no place for a shared expert");
    const int columns = routed.columns;
    queue.add(CopyRows{routed.data, out, routed.pitch, columns, columns, columns, sizeof(uint16_t), routes});
    return queue.mark("out");
  }
  Combine sum{.routed = routed,
              .routes = routes,
              .routed_scale = call.real("routed_scale", 1),
              .zero_experts = zero_experts_here(call),
              .x = x};
  if (weights.latent_up) sum = leave_latent(queue, *weights.latent_up, sum);
  if (weights.shared) sum.shared = add_shared_expert(queue, *weights.shared, x, routes.shared_weights);
  sum.out = out;
  queue.add(sum);
  queue.mark("out");
}

std::string layer_stages(const Call& call) {
  std::string stages = "gemm1,act,gemm2,weighted";
  if (!call.has("topk_ids"))
    stages += call.has("logits") ? ",topk_ids,topk_weights" : ",logits,topk_ids,topk_weights";
  const bool quantized = call.flag("quantized_x", false);
  if (read_scheme(call).activations.quantizer == Quantizer::None ||
      call.size(quantized ? "x_q" : "x", 0) == 0)
    return stages;
  const bool quantizes_tokens = !quantized && read_weight_on(call) != WeightOn::Input;
  return stages + (quantizes_tokens ? ",x_q,x_q_scale" : "") + ",act_q,act_q_scale";
}

}  // namespace cuda_backend
