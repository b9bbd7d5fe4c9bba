#include "steps.h"

namespace hip_backend {
namespace {

RouterRules read_rules(const Call& call, int experts) {
  const auto type = [&](const std::string& key) {
    return call.option<Element>(key,
                                {{"f32", Element::F32}, {"bf16", Element::Bf16}, {"fp16", Element::Fp16}});
  };
  const auto count = [&](const std::string& key, int64_t fallback, int least, int most) {
    const int64_t value = call.integer(key, fallback);
    require(value >= least && value <= most, key + " is out of range");
    return static_cast<int>(value);
  };
  const int groups = count("routing.n_group", 1, 1, experts);
  require(experts % groups == 0, "routing.n_group must divide the experts");
  return {.score = call.option<Score>("routing.score", {{"softmax", Score::Softmax},
                                                        {"none", Score::None},
                                                        {"sigmoid", Score::Sigmoid},
                                                        {"sqrt_softplus", Score::SqrtSoftplus}}),
          .normalization = call.option<Normalization>("routing.post", {{"none", Normalization::None},
                                                                       {"softmax", Normalization::Softmax},
                                                                       {"sigmoid", Normalization::Sigmoid},
                                                                       {"sum", Normalization::Sum}}),
          .logits_type = type("routing.logits_dtype"),
          .score_type = type("routing.score_dtype"),
          .bias_type = type("routing.bias_dtype"),
          .weight_type = type("routing.weight_dtype"),
          .zero_nonfinite = call.option<bool>("routing.nan", {{"keep", false}, {"zero", true}}),
          .group_top2 = call.option<bool>("routing.group_score", {{"top2", true}, {"max", false}}),
          .mask_zero = call.option<bool>("routing.mask", {{"-inf", false}, {"zero", true}}),
          .top_k = count("routing.top_k", call.integer("top_k", 1), 1, experts),
          .groups = groups,
          .kept_groups = groups > 1 ? count("routing.topk_group", 1, 1, groups) : 1,
          .appended = count("routing.n_shared", 0, 0, 1 << 16),
          .valid_tokens = call.integer("routing.valid_tokens", INT64_MAX),
          .eps = call.real("routing.eps", 0),
          .scale = call.real("routing.scale", 1),
          .appended_weight = call.real("routing.shared_weight", 1)};
}

Rows add_logits(Queue& queue, Element rounding) {
  const Call& call = queue.call();
  const Rows x = call.rows("x");
  const Rows weight = call.rows("router_weight");
  auto* logits = queue.output_or_take<float>("logits", x.count * weight.count);
  queue.add(ComputeLogits{x, weight, call.input<float>("router_bias"), rounding, logits});
  return {logits, x.count, weight.count, static_cast<int>(weight.count), Element::F32};
}

// Whether the GEMM can read 16-bit rows where they are.
bool is_ready(const RowSource& source) {
  const Rows& rows = source.rows;
  return !source.weighs && rows.columns % kStep == 0 && rows.pitch * 2 % kPieceBytes == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % kPieceBytes == 0;
}

}  // namespace

ChooseExperts add_router(Queue& queue) {
  const Call& call = queue.call();
  const bool given = call.has("logits");
  const RouterRules rules = read_rules(call, given ? call.size("logits", 1) : call.size("router_weight", 0));
  ChooseExperts choice{rules, given ? call.rows("logits") : add_logits(queue, rules.logits_type),
                       call.input<float>("bias")};
  require(choice.shared_bytes() <= ChooseExperts::kMostSharedBytes,
          "the router's scores do not fit shared memory, which holds about 6000 experts");
  if (call.has("tid2eid")) {
    choice.hash = {call.input<int32_t>("tid2eid"), call.size("tid2eid", 0), call.input<void>("input_ids"),
                   call.tensor("input_ids").dtype.bits == 64};
  }
  const int64_t slots = choice.logits.count * (rules.top_k + rules.appended);
  choice.ids = queue.output_or_take<int32_t>("topk_ids", slots);
  choice.weights = queue.output_or_take<float>("topk_weights", slots);
  queue.add(choice);
  return choice;
}

PlainCodes find_plain_codes(const Call& call, const Scheme& scheme, int columns, const std::string& codes,
                            const std::string& scales) {
  const int group = group_size(scheme.quantizer);
  return {call.output<uint8_t>(codes), call.output<void>(scales),
          ceil_div(columns * bits_of(scheme.tokens), 8), group != 0 ? ceil_div(columns, group) : 1};
}

TokenMatrix take_tokens(Queue& queue, const Scheme& scheme, int64_t rows, int columns) {
  const Target target = queue.tactic().target;
  TokenMatrix tokens{.steps = ceil_div(columns, kStep), .element = scheme.token_operand(target)};
  tokens.pitch = int64_t{tokens.steps} * kStep * bits_of(tokens.element) / 8;
  tokens.data = queue.take<uint8_t>(rows * tokens.pitch);
  if (scheme.weight_scales == WeightScales::Outer) tokens.row_scales = queue.take<float>(rows);
  if (scheme.quantizer == Quantizer::Fp8Group ||
      (scheme.quantizer == Quantizer::Micro && scheme.is_native(target)))
    tokens.step_scales = queue.take<uint32_t>(rows * tokens.steps);
  return tokens;
}

void add_quantizer(Queue& queue, const Scheme& scheme, const std::string& static_scale,
                   const RowSource& source, const TokenMatrix& tokens, const PlainCodes& shown) {
  const Quantizer quantizer = scheme.quantizer_for(queue.call(), static_scale);
  const auto* given = queue.call().input<float>(static_scale);
  if (quantizer == Quantizer::Fp8Tensor || quantizer == Quantizer::Fp8Row ||
      quantizer == Quantizer::Int8Row) {
    auto* maxima = queue.take_zeroed<uint32_t>(is_per_tensor(quantizer) ? 1 : source.routes.count);
    queue.add(FindMaxima{source, is_per_tensor(quantizer), maxima});
    given = reinterpret_cast<const float*>(maxima);
  }
  queue.add(Quantize{source, quantizer, scheme.tokens, given, tokens, shown});
}

TokenMatrix add_tokens(Queue& queue, const Scheme& scheme, const std::string& static_scale,
                       const RowSource& source, const PlainCodes& shown) {
  const Rows& rows = source.rows;
  require(rows.type == scheme.dtype, "activations must have the layer's dtype");
  if (scheme.quantizer == Quantizer::None && is_ready(source))
    return {static_cast<uint8_t*>(const_cast<void*>(rows.data)), rows.pitch * 2, rows.columns / kStep,
            rows.type};
  const TokenMatrix tokens = take_tokens(queue, scheme, source.routes.count, rows.columns);
  add_quantizer(queue, scheme, static_scale, source, tokens, shown);
  return tokens;
}

Schedule plain_schedule(const Queue& queue, int routes) {
  const int tile_size = queue.tactic().tile_size_for(routes, 1);
  return {tile_size, ceil_div(routes, tile_size)};
}

Schedule add_sort(Queue& queue, const Routes& routes, const Tally& tally) {
  Schedule schedule{queue.tactic().tile_size_for(routes.count, tally.experts)};
  // Each expert has one tile at most that is not full.
  schedule.most_tiles = smaller(routes.count, routes.count / schedule.tile_size + tally.experts);
  schedule.sorted = queue.take<int32_t>(routes.count);
  schedule.tiles = queue.take<TokenTile>(schedule.most_tiles);
  const PlanTiles plan{tally, queue.take<int32_t>(tally.experts), schedule};
  queue.add(plan);
  queue.add(ScatterRoutes{plan, routes});
  return schedule;
}

Gemm make_gemm(const Queue& queue, const PackedMatrix& weights, const TokenMatrix& tokens,
               const Routes& routes, const Schedule& schedule) {
  if (tokens.steps != weights.packed().steps)
    throw std::invalid_argument("a GEMM's operands differ in width");
  const Target target = queue.tactic().target;
  return {.target = target,
          .dtype = weights.scheme().dtype,
          .operand = weights.scheme().weight_operand(target),
          .weights = weights.packed(),
          .tokens = tokens,
          .routes = routes,
          .schedule = schedule};
}

}  // namespace hip_backend
