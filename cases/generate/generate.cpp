// From a line to its case.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "cases/generate/data_path.h"
#include "cases/generate/dense.h"
#include "cases/generate/lattice_plan.h"
#include "cases/generate/probes.h"
#include "cases/generate/routing_data.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"
#include "reference/formats/matrix.h"

namespace moecheck {
namespace {

Tensor scale_tensor(float scale) { return f32_tensor({1}, {&scale, 1}); }

// What a serving engine leaves in the padding rows of a batch: all NaN, or a few non-finite values.
void spoil_last_rows(const CaseLine& line, Problem& problem) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const char* name : {"x", "logits"}) {
    const Tensor tensor = problem.find(name);
    for (int64_t i = 0; tensor && i < line.nan_rows; ++i) {
      Tensor row = tensor[line.tokens - line.nan_rows + i];
      std::vector<float> values = to_floats(row);
      if (i % 3 == 0) std::ranges::fill(values, kNan);
      values[token_stream(line).of("padding").below(i, row.size())] = i % 3 == 2 ? kInfinity : kNan;
      encode_run(float_format(row.dtype()), values, row.mutable_bytes().data());
    }
  }
}

Problem route_problem(const CaseLine& line) {
  Problem problem{RouteSpec{line.router, line.experts, line.int64_ids}};
  add_routing(line, problem);
  return problem;
}

Problem quantize_problem(const CaseLine& line) {
  Problem problem{.op = QuantizeSpec{line.scheme}, .inputs = {{"x", dense_tokens(line)}}};
  if (line.static_scales) problem.weights["x_scale"] = scale_tensor(dense_x_scale(line));
  return problem;
}

Problem gemm_problem(const CaseLine& line) {
  TensorTypes types = activation_types("a", line.scheme.activations, line.tokens, line.hidden);
  types.merge(weight_types("b", line.scheme.weights, line.intermediate, line.hidden));
  if (!line.zero_points) types.erase("b_zero");
  const TensorMap tensors = allocate_tensors(types);
  (is_lattice(line.data) ? write_lattice_operands : write_dense_operands)(line, tensors);
  if (line.negative_scales)
    negate_some_scales(weight_stream(line), {0, line.intermediate, 0, line.hidden}, line.scheme.weights,
                       tensors.at("b_scale"));
  return make_problem(GemmSpec{line.scheme}, tensors);
}

std::shared_ptr<const LayerRecipe> recipe_of(const CaseLine& line) {
  if (is_probe(line.data)) return probe_layer(line);
  return is_lattice(line.data) ? lattice_layer(line) : dense_layer(line);
}

// Routed experts are those of an ordinary layer of the latent width.
std::shared_ptr<const ExpertStore> experts_of(CaseLine line, std::shared_ptr<const LayerRecipe> recipe,
                                              Rank tp, Rank ep) {
  if (line.latent > 0) {
    line.hidden = std::exchange(line.latent, 0);
    recipe = recipe_of(line);
  }
  return generated_experts(line, std::move(recipe), tp, ep);
}

// It keeps the size of the values. On a lattice each row picks one column, so that it keeps the values too.
void add_projection(const CaseLine& line, const std::string& name, int64_t rows, int64_t cols,
                    TensorMap& tensors) {
  const Random random = weight_stream(line).of(name);
  const float size = 1 / std::sqrt(static_cast<float>(cols));
  std::vector<float> values(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    if (is_lattice(line.data)) {
      values[row * cols + random.of("column").below(row, cols)] = random.sign(row);
    } else {
      for (int64_t i = row * cols; i < (row + 1) * cols; ++i) values[i] = size * random.normal(i);
    }
  }
  tensors[name] = encode_all(*line.scheme.dtype, {rows, cols}, values);
  if (!line.latent_bias) return;
  values.resize(rows);
  for (int64_t row = 0; row < rows; ++row) values[row] = 0.25F * random.of("bias").normal(row);
  round_all(*line.scheme.dtype, values);  // as frameworks hold it
  tensors[name + "_bias"] = f32_tensor({rows}, values);
}

void add_latent_tensors(const CaseLine& line, TensorMap& tensors) {
  add_projection(line, "latent_down", line.latent, line.hidden, tensors);
  add_projection(line, "latent_up", line.hidden, line.latent, tensors);
  if (!line.latent_norm) return;
  const Random random = weight_stream(line).of("latent_norm");
  std::vector<float> gains(line.latent);
  for (int64_t i = 0; i < line.latent; ++i) gains[i] = random.gain(i);
  tensors["latent_norm"] = encode_all(*line.scheme.dtype, {line.latent}, gains);
}

Problem problem_of(const CaseLine& line) {
  const LayerSpec spec = checked_layer_spec(line);
  switch (line.op) {
    case Op::Route:
      return route_problem(line);
    case Op::Quantize:
      return quantize_problem(line);
    case Op::Gemm:
      return gemm_problem(line);
    case Op::Activation:
      return {ActivationSpec{line.activation, line.scheme.dtype}, {{"z", activation_input(line)}}};
    case Op::Align:
      return align_problem(line);
    case Op::ActivationQuantize:
      return activation_quantize_problem(line);
    case Op::Combine:
      return combine_problem(line);
    default:
      return layer_from_recipe(line, spec, recipe_of(line));
  }
}

// The router's weights are named by their bytes, so that routers without any share the experts of given
// routing.
std::string weights_identity(const CaseLine& line, const Problem& problem) {
  std::string identity = expert_identity(line);
  if (line.ep.size > 1 && !problem.find("expert_map")) identity += " without its map";
  for (const char* name : {"bias", "expert_scale", "router_weight", "router_bias", "tid2eid"}) {
    const Tensor tensor = find_tensor(problem.weights, name);
    if (!tensor) continue;
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size());
    identity += fmt::format(" {}:{:016x}", name, Random(bytes.size()).of(bytes).bits(0));
  }
  return identity;
}

}  // namespace

Problem layer_from_recipe(const CaseLine& line, const LayerSpec& spec,
                          const std::shared_ptr<const LayerRecipe>& recipe) {
  Problem whole{.op = spec, .experts = experts_of(line, recipe, {}, {})};
  if (line.op == Op::Layout) {
    whole.op = LayoutSpec{spec, line.layout};
    return whole;
  }
  if (line.shared != SharedExpert::None) whole.weights = generate_shared_expert(line, *recipe);
  if (line.latent > 0) add_latent_tensors(line, whole.weights);
  if (line.static_scales) {
    whole.weights["x_scale"] = scale_tensor(recipe->x_scale());
    whole.weights["act_scale"] = scale_tensor(recipe->act_scale());
  }
  add_routing(line, whole);
  if (!whole.inputs.contains("x")) whole.inputs["x"] = recipe->x();
  if (line.redundant > 0) add_replicas(line, whole);

  Problem shard = shard_layer(with_whole_blocks(whole, line.tp.size, line.partial_blocks), line.tp, line.ep,
                              line.placement);
  // The same bytes as the shard's own store, which would make each expert whole and then cut it.
  if (line.partial_blocks == PartialBlocks::None && line.redundant == 0)
    shard.experts = experts_of(line, recipe, line.tp, line.ep);
  if (spec.packing.grouped()) keep_own_routes(shard);
  return shard;
}

Case generate(const CaseLine& line) {
  Problem problem = problem_of(line);
  Case result{.line = to_string(line),
              .problem = std::move(problem),
              .lattice = is_lattice(line.data),
              .probe = is_probe(line.data),
              .may_weigh_act = !line.model.empty() && find_model(line.model).may_weigh_act,
              .row_padding = line.row_padding};
  if (line.ranks > 0) layer_spec(result.problem).collective = collective_of(line);
  spoil_last_rows(line, result.problem);
  result.weights_id = weights_identity(line, result.problem);
  if (line.sample > 0) result.sampled_rows = line.sample;
  return result;
}

}  // namespace moecheck
