#include "reference/exchange/steps.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/core/type_checker.h"
#include "reference/exchange/row_grouping.h"
#include "reference/formats/convert.h"
#include "reference/layer/combine.h"
#include "reference/layer/expert_pass.h"
#include "reference/ops/ops.h"
#include "reference/ops/quantize_results.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

int64_t read_experts(const Params& params) {
  constexpr int64_t kMostExperts = int64_t{1} << 16;
  const int64_t experts = params.integer("experts");
  if (experts < 1 || experts > kMostExperts)
    refuse("experts must be from 1 to {}, not {}", kMostExperts, experts);
  return experts;
}

}  // namespace

OpSpec read_align(const Params& params, const Problem& /*tensors*/) {
  return AlignSpec{read_experts(params), read_alignment(params)};
}

TensorTypes align_outputs(const Problem& problem) {
  const auto& [experts, alignment] = std::get<AlignSpec>(problem.op);
  const Tensor& ids = matrix_input(problem, "topk_ids");
  TypeChecker checker = checker_for(problem);
  checker.require("topk_ids", {{DType::I32, ids.shape()}, {DType::I64, ids.shape()}});
  checker.allow("expert_map", {{DType::I32, {experts}}});
  checker.finish();
  const int64_t room = aligned_room(ids.size(), experts, alignment);
  return {{"sorted_routes", {DType::I32, {room}}},
          {"block_experts", {DType::I32, {room / alignment}}},
          {"padded_count", {DType::I32, {1}}}};
}

Tensor local_ids(const Problem& problem, int64_t experts) {
  const Tensor ids = problem.find("topk_ids");
  const Tensor map = problem.find("expert_map");
  std::vector<int32_t> locals;
  locals.reserve(ids.size());
  for (const int64_t id : to_integers(ids)) {
    const int64_t local = id < 0 || id >= experts ? -1 : map ? map.values<int32_t>()[id] : id;
    if (local < -1 || local >= experts)
      refuse("expert_map holds {}, but there are {} experts", local, experts);
    locals.push_back(static_cast<int32_t>(local));
  }
  return Tensor::from_values(DType::I32, ids.shape(), locals);
}

TensorMap run_align(const Problem& problem, const Profile& /*profile*/) {
  const auto& [experts, alignment] = std::get<AlignSpec>(problem.op);
  const Tensor ids = local_ids(problem, experts);
  const RowGrouping grouping = group_routes({RowForm::Contiguous, alignment}, ids, experts, 0);
  std::vector<int32_t> sorted(grouping.axes.front(), static_cast<int32_t>(ids.size()));
  std::vector<int32_t> blocks(sorted.size() / alignment, -1);
  for (int32_t route = 0; route < ids.size(); ++route) {
    const int64_t row = grouping.rows[route];
    if (row < 0) continue;
    sorted[row] = route;
    blocks[row / alignment] = ids.values<int32_t>()[route];
  }
  const auto used = static_cast<int32_t>((std::ssize(blocks) - std::ranges::count(blocks, -1)) * alignment);
  return {{"sorted_routes", Tensor::from_values(DType::I32, {std::ssize(sorted)}, sorted)},
          {"block_experts", Tensor::from_values(DType::I32, {std::ssize(blocks)}, blocks)},
          {"padded_count", Tensor::from_values(DType::I32, {1}, std::vector{used})}};
}

OpSpec read_activation_quantize(const Params& params, const Problem& /*tensors*/) {
  const Packing packing = packing_from_params(params);
  return ActivationQuantizeSpec{activation_from_params(params), scheme_from_params(params), packing,
                                packing.grouped() ? read_experts(params) : 0};
}

TensorTypes activation_quantize_outputs(const Problem& problem) {
  const auto& spec = std::get<ActivationQuantizeSpec>(problem.op);
  const Quantization& target = spec.scheme.activations;
  if (!target.scaled()) refuse("scheme {} does not quantize its activations", spec.scheme.name);
  check_scale_layout(spec.scheme, spec.packing.scales);
  const Tensor& z = matrix_input(problem, "z");
  TypeChecker checker = checker_for(problem);
  checker.require("z", {{spec.scheme.dtype->storage, z.shape()}});
  if (spec.packing.grouped()) checker.require("topk_ids", {{DType::I32, {z.dim(0), 1}}});
  if (target.takes_static_scale()) checker.allow("act_scale", {{DType::F32, {1}}, {DType::F32, {}}});
  checker.finish();
  return quantize_results(activation_types("q", target, z.dim(0), activated_width(problem)), target);
}

InputQuantizer output_quantizer(const Problem& problem, const std::string& variant) {
  const auto& spec = std::get<ActivationQuantizeSpec>(problem.op);
  const Tensor static_scale = problem.find("act_scale");
  if (variant == "none" || (!variant.empty() && check_quantizer_text(variant).group != 0))
    refuse("activation_quantize writes the scheme's codes and scales, which act_quant '{}' does not make",
           variant);
  return input_quantizer(spec.scheme,
                         variant.empty() ? quantizer_for_layout(spec.scheme.activations, spec.packing.scales,
                                                                static_cast<bool>(static_scale))
                                         : variant,
                         static_scale);
}

TensorMap run_activation_quantize(const Problem& problem, const Profile& profile) {
  const Format& dtype = *scheme_of(problem).value().dtype;
  const Tensor h = activated_rows(problem, profile, profile.rounds(RoundingPoint::Act) ? dtype : kF32);
  InputQuantizer quantizer = output_quantizer(problem, profile.act_quant);
  if (quantizer.needs_tensor_amax()) quantizer.tensor_amax = largest_magnitude(to_floats(h));
  return quantize_results(write_activation(quantizer(h), "q", quantizer.quantization),
                          quantizer.quantization);
}

OpSpec read_combine_op(const Params& params, const Problem& tensors) {
  return CombineSpec{&float_format(require_tensor(tensors.inputs, "y").dtype()), packing_from_params(params),
                     read_experts(params)};
}

TensorTypes combine_outputs(const Problem& problem) {
  const DType dtype = std::get<CombineSpec>(problem.op).dtype->storage;
  const Shape routes = matrix_input(problem, "topk_ids").shape();
  const int64_t hidden = require_tensor(problem.inputs, "y").dim(-1);
  TypeChecker checker = checker_for(problem);
  checker.require("topk_ids", {{DType::I32, routes}});
  checker.require("topk_weights", {{DType::F32, routes}});
  checker.require("y", {{dtype, {routes[0], routes[1], hidden}}});
  checker.finish();
  return {{"out", {dtype, {routes[0], hidden}}}};
}

TensorMap run_combine(const Problem& problem, const Profile& profile) {
  const auto& spec = std::get<CombineSpec>(problem.op);
  const Format& dtype = *spec.dtype;
  const Tensor y = problem.find("y");
  const Tensor ids = local_ids(problem, spec.experts);
  const int64_t hidden = y.dim(2);
  std::vector<float> out(y.dim(0) * hidden);
  parallel_for(y.dim(0), [&](int64_t token) {
    const std::vector<float> weights =
        route_weights(profile, dtype, to_floats(problem.find("topk_weights")[token]));
    std::vector<float> rows = to_floats(y[token]);
    std::vector<Term> terms;
    for (int64_t slot = 0; slot < y.dim(1); ++slot) {
      const int32_t id = ids[token].values<int32_t>()[slot];
      if (id < 0) continue;
      const std::span<float> row = std::span(rows).subspan(slot * hidden, hidden);
      terms.push_back({row, weights[slot], id, slot});
      if (profile.sum_takes_weight()) continue;
      terms.back().weight = 1;
      for (float& value : row) value *= weights[slot];
      if (profile.rounds(RoundingPoint::Weighted)) round_all(dtype, row);
    }
    combine(profile, dtype, terms, nullptr, std::span(out).subspan(token * hidden, hidden));
  });
  return {{"out", encode_all(dtype, {y.dim(0), hidden}, out)}};
}

}  // namespace moecheck
