#include "expert_pass.h"

#include "kernels/row_kernels.h"
#include "schedule.h"

namespace cuda_backend {
namespace {

constexpr ActivationFormat kDispatched{Quantizer::Fp8Dispatch, kFp8Group};

}  // namespace

WeightOn read_weight_on(const Call& call) {
  return static_cast<WeightOn>(call.choice("weight_on", "output", {"output", "gemm1", "input", "act"}));
}

ExpertPass::ExpertPass(Queue& queue, const PackedExperts& experts, const Routes& routes, bool routed,
                       bool routes_ready)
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
  scheduled_ = schedule_gemm(queue, routes, w13_, routes_ready);
  mark("sort");
}

Operand ExpertPass::quantize_input(const Rows& x) {
  const bool per_route = weight_on_ == WeightOn::Input;
  const bool dispatched = routed_ && call_.choice("dispatch", "plain", {"plain", "fp8"}) == 1;
  const ActivationFormat& format = scheme_.activations;
  const bool takes_dispatched =
      dispatched && format.quantizer == Quantizer::Fp8Group && format.group == kDispatched.group;
  Scheme scheme = scheme_;
  if (takes_dispatched) scheme.activations = kDispatched;
  Operand input(queue_, scheme, "x_scale", per_route ? count_ : x.count, x.columns);
  if (wants("x_q") || wants("x_q_scale")) input.keep_codes();
  if (per_route) {
    input.quantize(weigh_inputs(x), on_any_rank());
  } else {
    const Rows source = dispatched && !takes_dispatched ? through_dispatch(x) : x;
    input.quantize(source, token_rows(), source.data == call_.input<void>("x"));
  }
  mark("x_q");
  return input;
}

Operand ExpertPass::take_quantized_input() {
  Operand input(queue_, scheme_, "x_scale", routes_.tokens, w2_.used_results());
  input.take_quantized("x_q", token_rows());
  mark("x_q");
  return input;
}

Rows ExpertPass::add(const Operand& input, uint16_t* place) {
  const Operand hidden = add_first_gemm(input.for_gemm(weight_on_ == WeightOn::Input ? 1 : routes_.slots));
  const Rows weighted = add_second_gemm(hidden.for_gemm(1), place);
  if (routed_) {
    input.copy_out("x_q", "x_q_scale", token_rows());
    hidden.copy_out("act_q", "act_q_scale", routes_);
  }
  copy_stage("weighted", weighted);
  return weighted;
}

// Those of the input's rows that are no padding.
Routes ExpertPass::token_rows() const { return routes_.groups.exist() ? routes_ : every_row(routes_.tokens); }

Routes ExpertPass::on_any_rank() const {
  Routes routes = routes_;
  routes.expert_map = nullptr;
  routes.replicas = {};
  routes.local_experts = routes.experts;
  routes.ep_size = 1;
  routes.ep_rank = 0;
  return routes;
}

Rows ExpertPass::weigh_inputs(const Rows& x) {
  const int columns = round_up(x.columns, 8);
  auto* values = queue_.allocate<uint16_t>(count_ * columns);
  queue_.add(WeighInputs{x, routes_, values, columns});
  return {values, count_, columns, x.columns, x.dtype};
}

// D(code * scale), which is what the receiver of an FP8 dispatch makes of x.
Rows ExpertPass::through_dispatch(const Rows& x) {
  const int columns = round_up(x.columns, 8);
  auto* values = queue_.allocate<uint16_t>(x.count * columns);
  queue_.add(Quantize{.input = {x, token_rows()}, .result = {kDispatched, columns}, .values = values});
  return {values, x.count, columns, x.columns, x.dtype};
}

// Only a many-token block holds whole groups.
bool ExpertPass::first_gemm_quantizes() const {
  return scheme_.multiplies_codes() && scheme_.activations.group != 0 && scheduled_.path == Path::ManyTokens;
}

// Whether the second GEMM follows the first band by band. No kernel between them may make its tokens then.
// Unquantized h needs none, since it is written in whole steps.
bool ExpertPass::gemms_overlap() const {
  return scheduled_.path != Path::Portable && scheduled_.schedule.progress != nullptr &&
         (scheme_.activations.quantizer == Quantizer::None || first_gemm_quantizes());
}

Operand ExpertPass::add_first_gemm(const TokenOperand& tokens) {
  const int columns = w13_.results();
  Operand hidden(queue_, scheme_, "act_scale", count_, w13_.used_results());
  if (wants("act_q") || wants("act_q_scale")) hidden.keep_codes();
  const bool fused = first_gemm_quantizes();
  GroupedGemm gemm = scheduled_;
  gemm.reports_progress = gemms_overlap();
  gemm.weights = w13_.packed();
  gemm.tiles = w13_.used_tiles();
  gemm.tokens = tokens;
  gemm.activation = queue_.gpu().activation(call_, scheme_.dtype, !routed_);
  gemm.weigh_activated = gemm.weigh_shared = weight_on_ == WeightOn::Act;
  gemm.weigh_routed = weight_on_ == WeightOn::Gemm1 || gemm.weigh_activated;
  gemm.results = {.columns = columns, .used_columns = w13_.used_results()};
  if (!fused || wants("act")) gemm.results.values = queue_.allocate<uint16_t>(count_ * columns);
  if (wants("gemm1")) gemm.results.gate_up = queue_.allocate<uint16_t>(count_ * 2 * columns);
  if (fused) {
    gemm.results.codes = hidden.quantized().codes;
    gemm.results.code_scales = static_cast<float*>(hidden.quantized().block_scales);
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

Rows ExpertPass::add_second_gemm(const TokenOperand& tokens, uint16_t* place) {
  GroupedGemm gemm = scheduled_;
  if (gemm.taken_jobs != nullptr) ++gemm.taken_jobs;
  if (gemms_overlap()) gemm.awaited_tiles = w13_.used_tiles();
  auto* values = queue_.allocate<uint16_t>(count_ * w2_.results());
  if (place != nullptr && w2_.results() == w2_.used_results()) values = place;
  gemm.weights = w2_.packed();
  gemm.tiles = w2_.used_tiles();
  gemm.tokens = tokens;
  gemm.weigh_routed = weight_on_ == WeightOn::Output && routes_.weights != nullptr;
  gemm.weigh_shared = routes_.slots > routes_.top_k && weight_on_ != WeightOn::Act;
  gemm.results = {.values = values, .columns = w2_.results()};
  gemm.schedule_ready = true;
  queue_.add(gemm);
  mark("gemm2");
  if (wants("gemm2")) show_unweighted(gemm);
  return {values, count_, w2_.results(), w2_.used_results(), scheme_.dtype};
}

// The epilogue weighs its sums before it stores them, so this stage takes a launch of its own.
void ExpertPass::show_unweighted(GroupedGemm gemm) {
  const int columns = w2_.used_results();
  gemm.results = {.raw = queue_.allocate<float>(count_ * columns), .columns = columns};
  gemm.weigh_routed = gemm.weigh_shared = false;
  gemm.taken_jobs = nullptr;
  queue_.add(gemm);
  queue_.add(CopyRows{gemm.results.raw, call_.output<float>("gemm2"), columns, columns, columns, columns,
                      sizeof(float), routes_});
}

// A row of `rows` may hold several equally spaced `parts`, each of rows.columns values.
void ExpertPass::copy_stage(const std::string& stage, const Rows& rows, int parts) {
  if (!wants(stage) || call_.output<float>(stage) == nullptr) return;
  for (int64_t part = 0; part < parts; ++part) {
    queue_.add(CopyRows{static_cast<const uint16_t*>(rows.data) + part * rows.pitch / parts,
                        call_.output<float>(stage) + part * rows.columns, rows.pitch,
                        int64_t{parts} * rows.columns, rows.columns, rows.columns, sizeof(uint16_t), routes_,
                        true, rows.dtype});
  }
}

}  // namespace cuda_backend
