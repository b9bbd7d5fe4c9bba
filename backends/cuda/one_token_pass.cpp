#include "one_token_pass.h"

#include <algorithm>
#include <array>

#include "expert_pass.h"
#include "schedule.h"

namespace cuda_backend {
namespace {

bool suits_matrix(const PackedMatrix& matrix) {
  const PackedWeights& packed = matrix.packed();
  const ActivationFormat& activations = matrix.scheme().activations;
  const bool suits_input = packed.code == WeightCode::E4m3 ? activations.quantizer == Quantizer::Fp8Group
                                                           : activations.quantizer == Quantizer::None;
  return OneTokenGemm::takes(packed.code) && packed.dtype == Dtype::Bf16 && suits_input &&
         packed.steps * step_columns(packed.code) <= OneTokenGemm::kMaxColumns;
}

bool wants_stages(const Call& call) {
  constexpr std::array kStages{"x_q",   "x_q_scale",   "gemm1", "act",
                               "act_q", "act_q_scale", "gemm2", "weighted"};
  return std::ranges::any_of(kStages, [&](const char* stage) { return call.wants(stage); });
}

}  // namespace

bool OneTokenPass::suits(const Queue& queue, const Weights& weights, const Routes& routes) {
  const Call& call = queue.call();
  return routes.tokens == 1 && routes.slots <= Schedule::kMaxUnsorted && queue.gpu().is_hopper() &&
         is_tactic_free(call) && suits_matrix(weights.routed->w13) && suits_matrix(weights.routed->w2) &&
         !weights.latent_down && call.flag("gated", true) && !call.flag("quantized_x") &&
         call.text("dispatch", "plain") == "plain" && read_weight_on(call) == WeightOn::Output &&
         !wants_stages(call);
}

OneTokenPass::OneTokenPass(Queue& queue, const PackedExperts& experts, const Routes& routes, const Rows& x)
    : queue_(queue), w2_(experts.w2) {
  const PackedMatrix& w13 = experts.w13;
  require_fit(routes, w13);
  Operand input(queue, plain_scheme(x.dtype), "", 1, x.columns);
  input.quantize(x, every_row(1));
  auto* hidden = queue.allocate<uint16_t>(int64_t{routes.slots} * w13.results());
  queue.add(OneTokenGemm{.routes = routes,
                         .weights = w13.packed(),
                         .tiles = w13.used_tiles(),
                         .input = {input.for_gemm(1).data, routes.slots, 0, input.quantized().columns},
                         .activation = queue.gpu().activation(queue.call(), x.dtype, false),
                         .results = hidden,
                         .columns = w13.results(),
                         .used_columns = w13.used_results()});
  queue.mark("gemm1");
  second_ = {.routes = routes,
             .weights = w2_.packed(),
             .tiles = w2_.used_tiles(),
             .input = {hidden, routes.slots, w13.results(), w13.results()}};
}

Rows OneTokenPass::add_routes() {
  second_.columns = w2_.results();
  second_.results = queue_.allocate<uint16_t>(int64_t{second_.routes.slots} * second_.columns);
  queue_.add(second_);
  queue_.mark("gemm2");
  return {second_.results, second_.routes.slots, w2_.results(), w2_.used_results(), w2_.scheme().dtype};
}

void OneTokenPass::add_sum(uint16_t* out, float routed_scale) {
  second_.columns = w2_.used_results();
  second_.results = out;
  second_.sums = true;
  second_.routed_scale = routed_scale;
  queue_.add(second_);
  queue_.mark("gemm2");
}

}  // namespace cuda_backend
