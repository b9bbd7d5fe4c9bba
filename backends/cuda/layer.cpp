// The op moe_layer. Every intermediate has one row for each route, in the order of tokens and slots.
#include "errors.h"
#include "operand.h"
#include "ops.h"
#include "schedule.h"

namespace cuda_backend {
namespace {

enum class WeightOn : uint8_t { Output, Gemm1, Input };

WeightOn read_weight_on(const Call& call) {
  return static_cast<WeightOn>(call.choice("weight_on", "output", {"output", "gemm1", "input"}));
}

// Both GEMMs of one set of experts: the routed ones, or a separate shared one, which has no stages.
class ExpertPass {
 public:
  ExpertPass(Queue& queue, const PackedExperts& experts, const Routes& routes, bool routed)
      : queue_(queue),
        call_(queue.call()),
        w13_(experts.w13),
        w2_(experts.w2),
        scheme_(w13_.scheme()),
        routes_(routes),
        count_(int64_t{routes.tokens} * routes.slots),
        routed_(routed),
        weight_on_(routed ? read_weight_on(call_) : WeightOn::Output) {
    require_fit(routes, w13_);
    require_fit(routes, w2_);
  }

  // Returns each route's weighted result.
  Rows add(const Rows& x, bool routes_ready) {
    const bool per_route = weight_on_ == WeightOn::Input;
    Operand input(queue_, scheme_, "x_scale", per_route ? count_ : x.count, x.columns);
    if (wants("x_q") || wants("x_q_scale")) input.keep_codes();
    input.quantize(per_route ? weigh_inputs(x) : x, per_route ? on_any_rank() : every_row(x.count));
    mark("x_q");

    const GroupedGemm scheduled = schedule_gemm(queue_, routes_, w13_, routes_ready);
    mark("sort");
    const Operand hidden = add_first_gemm(scheduled, input.for_gemm(per_route ? 1 : routes_.slots));
    const Rows weighted = add_second_gemm(scheduled, hidden.for_gemm(1));
    if (routed_) {
      input.copy_out("x_q", "x_q_scale", every_row(x.count));
      hidden.copy_out("act_q", "act_q_scale", routes_);
    }
    copy_stage("weighted", weighted);
    return weighted;
  }

 private:
  bool wants(const std::string& stage) const { return routed_ && call_.wants(stage); }

  void mark(const char* stage) { queue_.mark(routed_ ? stage : "shared"); }

  Routes on_any_rank() const {
    Routes routes = routes_;
    routes.expert_map = nullptr;
    routes.local_experts = routes.experts;
    routes.ep_size = 1;
    routes.ep_rank = 0;
    return routes;
  }

  Rows weigh_inputs(const Rows& x) {
    const int columns = round_up(x.columns, 8);
    auto* values = queue_.allocate<uint16_t>(count_ * columns);
    queue_.add(WeighInputs{x, routes_, values, columns});
    return {values, count_, columns, x.columns, x.dtype};
  }

  Operand add_first_gemm(GroupedGemm gemm, const TokenOperand& tokens) {
    const int columns = w13_.results();
    Operand hidden(queue_, scheme_, "act_scale", count_, w13_.used_results());
    if (wants("act_q") || wants("act_q_scale")) hidden.keep_codes();
    // Only a many-token block holds whole groups.
    const bool fused = hidden.quantizer() == Quantizer::Fp8Group && gemm.path == Path::ManyTokens;
    gemm.weights = w13_.packed();
    gemm.tiles = w13_.used_tiles();
    gemm.tokens = tokens;
    gemm.activation = queue_.gpu().activation(call_, scheme_.dtype);
    gemm.weigh_routed = weight_on_ == WeightOn::Gemm1;
    gemm.results = {.columns = columns, .used_columns = w13_.used_results()};
    if (!fused || wants("act")) gemm.results.values = queue_.allocate<uint16_t>(count_ * columns);
    if (wants("gemm1")) gemm.results.gate_up = queue_.allocate<uint16_t>(count_ * 2 * columns);
    if (fused) {
      gemm.results.codes = hidden.codes();
      gemm.results.code_scales = hidden.float_scales();
    }
    queue_.add(gemm);
    mark("gemm1");

    if (!fused) hidden.quantize({gemm.results.values, count_, columns, columns, scheme_.dtype}, routes_);
    mark("act_q");
    copy_stage("act", {gemm.results.values, count_, columns, w13_.used_results(), scheme_.dtype});
    const int halves = gemm.activation.gated ? 2 : 1;
    copy_stage("gemm1",
               {gemm.results.gate_up, count_, int64_t{2} * columns, w13_.used_results(), scheme_.dtype},
               halves);
    return hidden;
  }

  Rows add_second_gemm(GroupedGemm gemm, const TokenOperand& tokens) {
    auto* values = queue_.allocate<uint16_t>(count_ * w2_.results());
    gemm.weights = w2_.packed();
    gemm.tiles = w2_.used_tiles();
    gemm.tokens = tokens;
    gemm.weigh_routed = weight_on_ == WeightOn::Output;
    gemm.weigh_shared = routes_.slots > routes_.top_k;
    gemm.results = {.values = values, .columns = w2_.results()};
    gemm.schedule_ready = true;
    queue_.add(gemm);
    mark("gemm2");
    if (wants("gemm2")) show_unweighted(gemm);
    return {values, count_, w2_.results(), w2_.used_results(), scheme_.dtype};
  }

  // The epilogue weighs its sums before it stores them, so this stage takes a launch of its own.
  void show_unweighted(GroupedGemm gemm) {
    const int columns = w2_.used_results();
    gemm.results = {.raw = queue_.allocate<float>(count_ * columns), .columns = columns};
    gemm.weigh_routed = gemm.weigh_shared = false;
    queue_.add(gemm);
    queue_.add(CopyRows{gemm.results.raw, call_.output<float>("gemm2"), columns, columns, columns, columns,
                        sizeof(float), routes_});
  }

  // A row of `rows` may hold several equally spaced `parts`, each of rows.columns values.
  void copy_stage(const std::string& stage, const Rows& rows, int parts = 1) {
    if (!wants(stage) || call_.output<float>(stage) == nullptr) return;
    for (int64_t part = 0; part < parts; ++part) {
      queue_.add(CopyRows{static_cast<const uint16_t*>(rows.data) + part * rows.pitch / parts,
                          call_.output<float>(stage) + part * rows.columns, rows.pitch,
                          int64_t{parts} * rows.columns, rows.columns, rows.columns, sizeof(uint16_t),
                          routes_, true, rows.dtype});
    }
  }

  Queue& queue_;
  const Call& call_;
  const PackedMatrix& w13_;
  const PackedMatrix& w2_;
  const Scheme& scheme_;
  Routes routes_;
  int64_t count_;
  bool routed_;
  WeightOn weight_on_;
};

Routes add_routes(Queue& queue, const PackedMatrix& w13, int tokens) {
  const Call& call = queue.call();
  Routes routes{.expert_map = call.input<int32_t>("expert_map"), .tokens = tokens};
  if (call.has("topk_ids")) {
    routes.ids = call.input<void>("topk_ids");
    routes.weights = call.input<float>("topk_weights");
    routes.ids_pitch = call.tensor("topk_ids").strides[0];
    routes.weights_pitch = call.tensor("topk_weights").strides[0];
    routes.wide_ids = call.tensor("topk_ids").dtype.bits == 64;
    routes.top_k = call.size("topk_ids", 1);
  } else {
    const ChooseExperts choice = add_router(queue);
    require(choice.router.n_shared == 0, "a layer takes no routing.n_shared");
    routes.ids = choice.ids;
    routes.weights = choice.weights;
    routes.ids_pitch = routes.weights_pitch = routes.top_k = choice.router.top_k;
  }
  routes.local_experts = call.size("w13", 0);
  routes.experts = call.has("expert_map") ? call.size("expert_map", 0) : routes.local_experts;
  routes.slots = routes.top_k + w13.experts() - routes.local_experts;
  routes.ep_size = static_cast<int>(call.integer("ep_size", 1));
  routes.ep_rank = static_cast<int>(call.integer("ep_rank", 0));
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

}  // namespace

void add_layer(Queue& queue, const Weights& weights) {
  const Call& call = queue.call();
  const Rows x = call.rows("x");
  require(x.dtype == weights.routed->w13.scheme().dtype, "x must have the layer's dtype");
  Routes routes = add_routes(queue, weights.routed->w13, static_cast<int>(x.count));
  if (x.count == 0) return;
  routes.shared_weights = add_shared_gate(queue, x);
  queue.mark("routing");

  const bool routes_ready = call.has("topk_ids") && !call.has("shared_gate");
  const Rows routed = ExpertPass(queue, *weights.routed, routes, true).add(x, routes_ready);
  auto* out = call.output<uint16_t>("out");
  if (call.flag("unsummed", false)) {
    require(!call.has("shared_w13"), "an unsummed output has no place for a shared expert");
    queue.add(
        CopyRows{routed.data, out, routed.pitch, x.columns, x.columns, x.columns, sizeof(uint16_t), routes});
    return queue.mark("out");
  }
  const void* shared = nullptr;
  if (weights.shared) {
    Routes everyone = every_row(x.count);
    everyone.weights = routes.shared_weights;
    everyone.weights_pitch = 1;
    shared = ExpertPass(queue, *weights.shared, everyone, false).add(x, false).data;
  }
  queue.add(Combine{routed, static_cast<const uint16_t*>(shared), routes, out});
  queue.mark("out");
}

std::string layer_stages(const Call& call) {
  std::string stages = "gemm1,act,gemm2,weighted";
  if (!call.has("topk_ids"))
    stages += call.has("logits") ? ",topk_ids,topk_weights" : ",logits,topk_ids,topk_weights";
  if (read_scheme(call).activations == Quantizer::None || call.size("x", 0) == 0) return stages;
  return stages + (read_weight_on(call) == WeightOn::Input ? "" : ",x_q,x_q_scale") + ",act_q,act_q_scale";
}

bool is_batch_invariant(const Call& call) {
  const bool layer = call.op() == "moe_layer";
  if (!layer && call.op() != "quantize") return true;
  const bool per_tensor = call.text("scheme", "") == "fp8_tensor" ||
                          (call.has("shared_w13") && call.text("shared_scheme", "") == "fp8_tensor");
  return !per_tensor || (call.has("x_scale") && (!layer || call.has("act_scale")));
}

}  // namespace cuda_backend
