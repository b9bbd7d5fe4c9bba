#include "cases/generate/data_path.h"

#include <algorithm>

#include "cases/generate/dense.h"
#include "cases/generate/recipe.h"
#include "cases/generate/routing_data.h"
#include "reference/core/error.h"
#include "reference/exchange/row_grouping.h"
#include "reference/exchange/steps.h"
#include "reference/formats/convert.h"
#include "reference/layer/sharding.h"

namespace moecheck {
namespace {

int64_t slots_of(const CaseLine& line) { return line.op == Op::ActivationQuantize ? 1 : line.top_k(); }

// The result includes the map of this rank's experts, if there are other ranks.
Problem given_routes(CaseLine line) {
  line.router.top_k = slots_of(line);
  Problem problem;
  add_routing(line, problem);
  if (line.ep.size > 1)
    problem.weights["expert_map"] = make_expert_map(line.experts, line.ep, line.placement);
  return problem;
}

// Returns the number of experts on this rank.
int64_t use_local_ids(Problem& problem, int64_t experts) {
  problem.inputs["topk_ids"] = local_ids(problem, experts);
  const auto map = problem.weights.extract("expert_map");
  return map ? experts - std::ranges::count(map.mapped().values<int32_t>(), -1) : experts;
}

std::vector<int64_t> shuffled(std::vector<int64_t> values, Random random) {
  for (int64_t i = 1; i < std::ssize(values); ++i) std::swap(values[i], values[random.below(i, i + 1)]);
  return values;
}

}  // namespace

Packing CaseLine::packing() const {
  Packing result{.rows = rows, .scales = scale_layout};
  if (rows == RowForm::Contiguous) result.alignment = alignment;
  if (rows == RowForm::Masked)
    result.expected_rows =
        expected_rows > 0 ? expected_rows : std::max<int64_t>(ceil_div(tokens * slots_of(*this), experts), 1);
  return result;
}

int64_t grouped_rows(const CaseLine& line) {
  if (line.op == Op::Align) return aligned_room(line.tokens * line.top_k(), line.experts, line.alignment);
  if (line.rows == RowForm::Tokens) return 0;
  return element_count(grouped_axes(line.packing(), {line.tokens, slots_of(line)},
                                    ceil_div(line.experts, line.ep.size),
                                    std::max(line.tokens, line.capacity)));
}

void check_data_path(const CaseLine& line) {
  const bool grouped = line.rows != RowForm::Tokens;
  read_alignment({{"alignment", line.alignment}});
  if (line.alignment != kUsualAlignment && line.rows != RowForm::Contiguous && line.op != Op::Align)
    refuse("alignment needs rows=contiguous, or op=align");
  if (line.expected_rows != 0 && line.rows != RowForm::Masked) refuse("expected_rows needs rows=masked");
  if (line.replica_choice != ReplicaChoice::Hash && line.redundant == 0)
    refuse("replica_choice needs redundant=N");
  if (line.quantized_x && line.route == RouteFrom::Router)
    refuse("route=router needs x itself, not quantized_x");
  if ((line.quantized_x || grouped) && line.row_padding > 0)
    refuse("row_padding is for a 16-bit x with a row for each token");
  if (grouped && (line.unsummed || line.int64_ids || line.nan_rows > 0))
    refuse("rows={} has no routes of its own for unsummed, ids or nan_rows", kRowFormNames.name(line.rows));
  if (line.rows == RowForm::Masked && line.load == Load::Repeated)
    refuse("a masked expert has room for each token once, so rows=masked does not go with load=repeated");
  if (grouped && line.capacity > 0 && line.capacity < line.tokens)
    refuse("with grouped rows, capacity must be at least the {} tokens, not {}", line.tokens, line.capacity);
  if (line.op != Op::ActivationQuantize) return;
  check_scale_layout(line.scheme, line.scale_layout);
  if (line.load != Load::Uniform && (!grouped || line.load == Load::NoExpert))
    refuse("load={} needs grouped rows, each of which has an expert", kLoadNames.name(line.load));
}

void add_replicas(const CaseLine& line, Problem& layer) {
  const Random random = weight_stream(line).of("replicas");
  const std::vector<int64_t> by_load = shuffled(count_up(line.experts), random.of("hot"));
  std::vector<int64_t> logical = count_up(line.experts);
  // Few experts get the copies, so that some have three or more.
  const int64_t hot = std::min(line.experts, ceil_div(2 * line.redundant, 3));
  for (int64_t i = 0; i < line.redundant; ++i) logical.push_back(by_load[random.below(i, hot)]);
  logical = shuffled(std::move(logical), random.of("order"));

  std::vector<int32_t> counts(line.experts);
  for (const int64_t id : logical) ++counts[id];
  const int64_t most = std::ranges::max(counts);
  std::vector<int32_t> replicas(line.experts * most, -1);
  for (const int64_t physical : shuffled(count_up(std::ssize(logical)), random.of("table")))
    *std::find(replicas.begin() + logical[physical] * most, replicas.end(), -1) =
        static_cast<int32_t>(physical);
  layer.weights["replica_counts"] = Tensor::from_values(DType::I32, {line.experts}, counts);
  layer.weights["replicas"] = Tensor::from_values(DType::I32, {line.experts, most}, replicas);
  layer.experts = computed_experts(
      std::ssize(logical), layer.experts->types(),
      [store = layer.experts, logical](int64_t physical) { return store->expert(logical[physical]); });
}

void keep_own_routes(Problem& layer) {
  LayerSpec& spec = layer_spec(layer);
  spec.experts = use_local_ids(layer, spec.experts);
  spec.ep = {};
  const Tensor ids = layer.find("topk_ids");
  layer.inputs["topk_weights"] = f32_tensor(ids.shape(), std::vector(ids.size(), 1.0F));
  // The kernel never sees a token without a route, so that must not count for a per-tensor scale.
  for (int64_t token = 0; spec.scheme.activations.per_tensor() && token < ids.dim(0); ++token) {
    if (std::ranges::max(ids[token].values<int32_t>()) < 0)
      std::ranges::fill(layer.find("x")[token].mutable_bytes(), std::byte{0});
  }
}

Problem align_problem(const CaseLine& line) {
  Problem problem = given_routes(line);
  problem.op = AlignSpec{line.experts, line.alignment};
  problem.inputs.erase("topk_weights");
  return problem;
}

Problem activation_quantize_problem(const CaseLine& line) {
  const bool grouped = line.rows != RowForm::Tokens;
  Problem problem{
      ActivationQuantizeSpec{line.activation, line.scheme, line.packing(), grouped ? line.experts : 0},
      {{"z", activation_input(line)}}};
  if (grouped) problem.inputs["topk_ids"] = given_routes(line).find("topk_ids");
  if (line.static_scales) {
    // A few values pass it, and saturate.
    const float peak = 32 * gate_deviation(line.activation) * up_deviation(line.activation);
    problem.weights["act_scale"] =
        f32_tensor({1}, std::array{static_scale_for(line.scheme.activations, peak)});
  }
  return problem;
}

Problem combine_problem(const CaseLine& line) {
  Problem problem = given_routes(line);
  problem.op = CombineSpec{line.scheme.dtype, line.packing(), use_local_ids(problem, line.experts)};
  const Random random = token_stream(line).of("y");
  const Shape shape{line.tokens, line.top_k(), line.hidden};
  std::vector<float> y(element_count(shape));
  // On a lattice, the terms of one sign add up to no more than the dtype holds exactly.
  const int64_t largest = std::max<int64_t>(64 / line.top_k(), 1);
  for (int64_t i = 0; i < std::ssize(y); ++i)
    y[i] = is_lattice(line.data) ? static_cast<float>(random.below(i, 2 * largest + 1) - largest)
                                 : random.heavy(i);
  problem.inputs["y"] = encode_all(*line.scheme.dtype, shape, y);
  return problem;
}

}  // namespace moecheck
