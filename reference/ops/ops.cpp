#include "reference/ops/ops.h"

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/core/type_checker.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/projection.h"
#include "reference/layouts/weight_layout.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

TypeChecker checker_for(const Problem& problem) { return {types_of(all_tensors(problem)), "the tensor"}; }

const Tensor& matrix_input(const Problem& problem, std::string_view name) {
  const Tensor& tensor = require_tensor(problem.inputs, name);
  if (tensor.rank() != 2) refuse("'{}' must be a matrix, not {}", name, to_string(tensor.shape()));
  return tensor;
}

TensorTypes layer_outputs(const Problem& problem) {
  const LayerSpec spec = layer_spec(problem);
  const int64_t tokens = problem.find("x").dim(0);
  return {{"out",
           {spec.scheme.dtype->storage,
            spec.unsummed ? Shape{tokens, spec.top_k, spec.hidden} : Shape{tokens, spec.hidden}}}};
}

TensorMap run_whole_layer(const Problem& problem, const Profile& profile) {
  return run_layer(problem, profile);
}

TensorTypes route_outputs(const Problem& problem) {
  const Router router = router_from_params(problem.params.under("routing."));
  if (const int64_t top_k = problem.params.integer("top_k", router.top_k); top_k != router.top_k)
    refuse("top_k is {}, but routing.top_k, which a router goes by, is {}", top_k, router.top_k);
  const Tensor weight = problem.find("router_weight");
  const Tensor& source = matrix_input(problem, weight ? "x" : "logits");
  const int64_t experts = weight ? weight.dim(0) : source.dim(1);
  check_router(router, experts);
  TypeChecker checker = checker_for(problem);
  if (weight) checker.require("x", any_float(source.shape()));
  check_router_tensors(checker, problem, source.dim(0), experts, router.top_k, source.dim(1));
  checker.finish();
  const Shape routes{source.dim(0), router.top_k + router.n_shared};
  return {{"topk_ids", {DType::I32, routes}}, {"topk_weights", {DType::F32, routes}}};
}

TensorMap run_route(const Problem& problem, const Profile& profile) {
  Router router = router_from_params(problem.params.under("routing."));
  if (profile.bias_bf16) router.bias_dtype = &kBf16;
  const Routing routing = route(router, router_logits(router, problem), problem);
  return {{"topk_ids", routing.ids}, {"topk_weights", routing.weights}};
}

TensorTypes quantize_outputs(const Problem& problem) {
  const Scheme scheme = scheme_from_params(problem.params);
  if (!scheme.activations.scaled()) refuse("scheme {} does not quantize its activations", scheme.name);
  const Tensor& x = matrix_input(problem, "x");
  TypeChecker checker = checker_for(problem);
  checker.require("x", any_float(x.shape()));
  if (scheme.activations.takes_static_scale())
    checker.allow("x_scale", {{DType::F32, {1}}, {DType::F32, {}}});
  checker.finish();
  const TensorTypes types = activation_types("q", scheme.activations, x.dim(0), x.dim(1));
  return {{"q", types.at("q")}, {"scale", types.at("q_scale")}};
}

TensorMap run_quantize(const Problem& problem, const Profile& profile) {
  const Quantization target = scheme_from_params(problem.params).activations;
  std::optional<float> static_scale;
  if (const Tensor given = problem.find("x_scale")) static_scale = to_floats(given).at(0);
  const std::string variant = profile.x_quant.empty()
                                  ? default_activation_quantizer(target, static_scale.has_value())
                                  : profile.x_quant;
  const TensorMap tensors =
      write_activation(quantize(problem.find("x"), target, variant, static_scale), "q", target);
  return {{"q", tensors.at("q")}, {"scale", tensors.at("q_scale")}};
}

TensorTypes gemm_outputs(const Problem& problem) {
  const auto [a, b] = gemm_operands(problem);
  const Scheme scheme = scheme_from_params(problem.params);
  TensorTypes read = activation_types("a", scheme.activations, a.rows, a.cols);
  read.merge(weight_types("b", scheme.weights, b.rows, b.cols));
  TypeChecker checker = checker_for(problem);
  for (const auto& [name, type] : read) checker.allow_any_type(name);  // read_matrix() has checked them
  checker.finish();
  return {{"out", {DType::F32, {a.rows, b.rows}}}};
}

TensorMap run_gemm(const Problem& problem, const Profile& profile) {
  const auto [a, b] = gemm_operands(problem);
  const Projection projection{profile.gemm1, profile.epilogue, scheme_from_params(problem.params).dtype};
  return {{"out", f32_tensor({a.rows, b.rows}, project(projection, a, b, {}, {}))}};
}

TensorTypes activation_outputs(const Problem& problem) {
  const Tensor& z = matrix_input(problem, "z");
  const bool gated = activation_from_params(problem.params).gated;
  if (gated && z.dim(1) % 2 != 0)
    refuse("a gated activation needs an even number of columns, not {}", z.dim(1));
  TypeChecker checker = checker_for(problem);
  checker.require("z", any_float(z.shape()));
  checker.finish();
  return {{"out", {z.dtype(), {z.dim(0), z.dim(1) / (gated ? 2 : 1)}}}};
}

TensorMap run_activation(const Problem& problem, const Profile& profile) {
  const TensorType out = activation_outputs(problem).at("out");
  const Format& dtype = float_format(out.dtype);
  const Activation activation = activation_from_params(problem.params);
  const ActivationArithmetic arithmetic{profile.act_math, &dtype, profile.rounds(RoundingPoint::ActFn),
                                        profile.rounds(RoundingPoint::ActSteps)};
  const Tensor z = problem.find("z");
  std::vector<float> h(element_count(out.shape));
  parallel_for(z.dim(0), [&](int64_t row) {
    activate(activation, arithmetic, to_floats(z[row]),
             std::span(h).subspan(row * out.shape[1], out.shape[1]));
  });
  return {{"out", encode_all(dtype, out.shape, h)}};
}

TensorTypes layout_outputs(const Problem& problem) {
  if (!problem.experts) refuse("the tensor 'w13' is missing");
  const Problem arranged = arrange_weights(problem, problem.params.text("layout"));
  TensorTypes types;
  for (const auto& [name, type] : types_of(arranged.weights)) types["out_" + name] = type;
  for (auto [name, type] : arranged.experts->types()) {
    type.shape.insert(type.shape.begin(), arranged.experts->count());
    types["out_" + name] = type;
  }
  return types;
}

TensorMap run_layout(const Problem& problem, const Profile& /*profile*/) {
  Problem arranged = arrange_weights(problem, problem.params.text("layout"));
  arranged.inputs.clear();
  TensorMap outputs;
  for (const auto& [name, tensor] : all_tensors(arranged)) outputs["out_" + name] = tensor;
  return outputs;
}

struct OpDefinition {
  TensorTypes (*output_types)(const Problem&);
  TensorMap (*run)(const Problem&, const Profile&);
};

// In the order of Op.
constexpr std::array<OpDefinition, 6> kOps{{{layer_outputs, run_whole_layer},
                                            {route_outputs, run_route},
                                            {quantize_outputs, run_quantize},
                                            {gemm_outputs, run_gemm},
                                            {activation_outputs, run_activation},
                                            {layout_outputs, run_layout}}};

const OpDefinition& definition(const Problem& problem) {
  return kOps.at(static_cast<size_t>(op_of(problem)));
}

}  // namespace

std::pair<Matrix, Matrix> gemm_operands(const Problem& problem) {
  const Scheme scheme = scheme_from_params(problem.params);
  const TensorMap tensors = all_tensors(problem);
  const int64_t cols = matrix_input(problem, "a").dim(1) * (scheme.activations.element->packed() ? 2 : 1);
  return {read_matrix(tensors, "a", scheme.activations, cols),
          read_matrix(tensors, "b", scheme.weights, cols)};
}

TensorTypes output_types(const Problem& problem) { return definition(problem).output_types(problem); }

TensorTypes stage_types(const Problem& problem) {
  if (op_of(problem) != Op::MoeLayer) return {};
  const LayerSpec spec = layer_spec(problem);
  const int64_t tokens = problem.find("x").dim(0);
  const auto per_route = [&](int64_t width) { return TensorType{DType::F32, {tokens, spec.top_k, width}}; };
  TensorTypes types{{"gemm1", per_route(spec.gemm1_width())},
                    {"act", per_route(spec.intermediate)},
                    {"gemm2", per_route(spec.hidden)},
                    {"weighted", per_route(spec.hidden)}};
  if (spec.router) {
    types["topk_ids"] = {DType::I32, {tokens, spec.top_k}};
    types["topk_weights"] = {DType::F32, {tokens, spec.top_k}};
    if (problem.find("router_weight")) types["logits"] = {DType::F32, {tokens, spec.experts}};
  }
  if (const Quantization& target = spec.scheme.activations; target.scaled()) {
    if (spec.weight_on != WeightOn::Input) types.merge(activation_types("x_q", target, tokens, spec.hidden));
    types.merge(activation_types("act_q", target, tokens * spec.top_k, spec.intermediate));
    std::erase_if(types, [](const auto& entry) { return entry.first.ends_with("_scale2"); });
  }
  return types;
}

TensorMap run_op(const Problem& problem, const Profile& profile) {
  output_types(problem);
  return definition(problem).run(problem, profile);
}

}  // namespace moecheck
