#include "reference/ops/ops.h"

#include "reference/core/error.h"
#include "reference/core/overloaded.h"
#include "reference/core/parallel.h"
#include "reference/core/type_checker.h"
#include "reference/exchange/steps.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/layer_tensors.h"
#include "reference/layer/projection.h"
#include "reference/layer/sender.h"
#include "reference/layouts/weight_layout.h"
#include "reference/ops/quantize_results.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

OpSpec read_layer(const Params& params, const Problem& tensors) {
  return layer_spec_from_params(with_sizes_from_tensors(params, tensors));
}

// A profile whose GEMMs are exact takes the same for granted of the layer's other parts.
bool describes_parts(const Profile& profile, const LayerSpec& spec) {
  const bool exact_gemms = profile.gemm1 == GemmArithmetic{} && profile.gemm2 == GemmArithmetic{};
  if (spec.shared_scheme && *spec.shared_scheme != spec.scheme && !profile.shared && !exact_gemms)
    return false;
  if (spec.latent && !profile.latent && !exact_gemms) return false;
  if (spec.latent && spec.latent->norm_eps && !profile.latent_norm_divides) return false;
  const bool adds_in_turn = (profile.combine == Combine::F32 || profile.combine == Combine::F32Fma) &&
                            profile.sum_order == SumOrder();
  return spec.zero_experts == 0 || (profile.zero_experts_last && adds_in_turn) ||
         (exact_gemms && profile.combine == Combine::Exact);
}

bool layer_is_complete(const Profile& profile, const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  std::set<ProfileField> open = profile.open;
  if (!spec.scheme.activations.scaled()) {
    open.erase(ProfileField::XQuant);
    open.erase(ProfileField::ActQuant);
  }
  const bool has_separate_expert = spec.shared_scheme && !spec.shared_fused;
  if (given_x_quantizer(problem, profile) && !has_separate_expert) open.erase(ProfileField::XQuant);
  if (spec.unsummed) open.erase(ProfileField::Combine);
  // These go by the order of the experts, which says nothing of their copies.
  const bool by_expert = profile.combine == Combine::ByExpert || profile.combine == Combine::F32ByExpert;
  if (spec.redundant > 0 && (by_expert || profile.gemm1.stream_k || profile.gemm2.stream_k)) return false;
  for (const auto& extra : {profile.gemm1_quant, profile.route_quant}) {
    if (extra && extra->variant.empty()) return false;
  }
  if (problem.find("shared_gate") && !profile.exact_shared_gate) return false;
  if (spec.routed_scale != 1 && !profile.routed_scale) return false;
  if (!describes_parts(profile, spec)) return false;
  return open.empty();
}

double router_products(const Problem& problem) {
  return static_cast<double>(problem.find("router_weight").size());
}

double router_and_latent_products(const Problem& problem) {
  return router_products(problem) + 2 * static_cast<double>(problem.find("latent_down").size());
}

TensorTypes layer_outputs(const Problem& problem) {
  const LayerSpec& spec = layer_spec(problem);
  const int64_t tokens = problem.find("x").dim(0);
  return {{"out",
           {spec.scheme.dtype->storage,
            spec.unsummed ? Shape{tokens, spec.top_k, spec.hidden} : Shape{tokens, spec.model_hidden()}}}};
}

TensorMap run_whole_layer(const Problem& problem, const Profile& profile) {
  return run_layer(problem, profile);
}

OpSpec read_route(const Params& params, const Problem& tensors) {
  const Router router = router_from_params(params.under("routing."));
  if (const int64_t top_k = params.integer("top_k", router.top_k); top_k != router.top_k)
    refuse("top_k is {}, but routing.top_k, which a router goes by, is {}", top_k, router.top_k);
  const Tensor weight = tensors.find("router_weight");
  return RouteSpec{router, weight ? weight.dim(0) : matrix_input(tensors, "logits").dim(1),
                   params.flag("int64_ids", false)};
}

TensorTypes route_outputs(const Problem& problem) {
  const Router router = router_of(problem).value();
  const Tensor weight = problem.find("router_weight");
  const Tensor& source = matrix_input(problem, weight ? "x" : "logits");
  const int64_t experts = std::get<RouteSpec>(problem.op).experts;
  check_router(router, experts);
  TypeChecker checker = checker_for(problem);
  if (weight) checker.require("x", any_float(source.shape()));
  check_router_tensors(checker, problem, source.dim(0), experts, router.top_k, source.dim(1));
  checker.finish();
  const Shape routes{source.dim(0), router.top_k + router.n_shared};
  const DType ids = std::get<RouteSpec>(problem.op).int64_ids ? DType::I64 : DType::I32;
  return {{"topk_ids", {ids, routes}}, {"topk_weights", {DType::F32, routes}}};
}

TensorMap run_route(const Problem& problem, const Profile& profile) {
  Router router = router_of(problem).value();
  if (profile.bias_bf16) router.bias_dtype = &kBf16;
  const Routing routing = route(router, router_logits(router, problem), problem);
  return route_results(std::get<RouteSpec>(problem.op), routing);
}

TensorTypes quantize_outputs(const Problem& problem) {
  const Scheme scheme = scheme_of(problem).value();
  if (!scheme.activations.scaled()) refuse("scheme {} does not quantize its activations", scheme.name);
  const Tensor& x = matrix_input(problem, "x");
  TypeChecker checker = checker_for(problem);
  checker.require("x", any_float(x.shape()));
  if (scheme.activations.takes_static_scale())
    checker.allow("x_scale", {{DType::F32, {1}}, {DType::F32, {}}});
  checker.finish();
  return quantize_results(activation_types("q", scheme.activations, x.dim(0), x.dim(1)), scheme.activations);
}

TensorMap run_quantize(const Problem& problem, const Profile& profile) {
  const Quantization target = scheme_of(problem).value().activations;
  std::optional<float> static_scale;
  if (const Tensor given = problem.find("x_scale")) static_scale = to_floats(given).at(0);
  const std::string variant = profile.x_quant.empty()
                                  ? default_activation_quantizer(target, static_scale.has_value())
                                  : profile.x_quant;
  return quantize_results(
      write_activation(quantize(problem.find("x"), target, variant, static_scale), "q", target), target);
}

TensorTypes gemm_outputs(const Problem& problem) {
  const auto [a, b] = gemm_operands(problem);
  const Scheme scheme = scheme_of(problem).value();
  TensorTypes read = activation_types("a", scheme.activations, a.rows, a.cols);
  read.merge(weight_types("b", scheme.weights, b.rows, b.cols));
  TypeChecker checker = checker_for(problem);
  for (const auto& [name, type] : read) checker.allow_any_type(name);  // read_matrix() has checked them
  checker.finish();
  return {{"out", {DType::F32, {a.rows, b.rows}}}};
}

double gemm_products(const Problem& problem) {
  const Matrix b = gemm_operands(problem).second;
  return static_cast<double>(b.rows) * static_cast<double>(b.cols);
}

TensorMap run_gemm(const Problem& problem, const Profile& profile) {
  const auto [a, b] = gemm_operands(problem);
  const Projection projection{profile.gemm1, profile.epilogue, scheme_of(problem).value().dtype};
  return {{"out", f32_tensor({a.rows, b.rows}, project(projection, a, b, {}, {}))}};
}

OpSpec read_activation(const Params& params, const Problem& tensors) {
  return ActivationSpec{activation_from_params(params), &float_format(matrix_input(tensors, "z").dtype())};
}

TensorTypes activation_outputs(const Problem& problem) {
  const Tensor& z = matrix_input(problem, "z");
  TypeChecker checker = checker_for(problem);
  checker.require("z", any_float(z.shape()));
  checker.finish();
  return {{"out", {z.dtype(), {z.dim(0), activated_width(problem)}}}};
}

TensorMap run_activation(const Problem& problem, const Profile& profile) {
  return {{"out", activated_rows(problem, profile, float_format(problem.find("z").dtype()))}};
}

OpSpec read_layout(const Params& params, const Problem& tensors) {
  Params layer{{"top_k", int64_t{1}}};
  layer.merge(params);
  return LayoutSpec{layer_spec_from_params(with_sizes_from_experts(layer, tensors)), params.text("layout")};
}

TensorTypes layout_outputs(const Problem& problem) {
  const Problem arranged = arrange_weights(problem, std::get<LayoutSpec>(problem.op).layout);
  TensorTypes types;
  for (const auto& [name, type] : types_of(arranged.weights)) types["out_" + name] = type;
  for (auto [name, type] : arranged.experts->types()) {
    type.shape.insert(type.shape.begin(), arranged.experts->count());
    types["out_" + name] = type;
  }
  return types;
}

TensorMap run_layout(const Problem& problem, const Profile& /*profile*/) {
  Problem arranged = arrange_weights(problem, std::get<LayoutSpec>(problem.op).layout);
  arranged.inputs.clear();
  TensorMap outputs;
  for (const auto& [name, tensor] : all_tensors(arranged)) outputs["out_" + name] = tensor;
  return outputs;
}

template <typename Spec>
OpSpec read_scheme_alone(const Params& params, const Problem& /*tensors*/) {
  return Spec{scheme_from_params(params)};
}

template <ProfileField... kFields>
bool declares([[maybe_unused]] const Profile& profile, const Problem& /*problem*/) {
  return (!profile.is_open(kFields) && ...);
}

bool never_complete(const Profile& /*profile*/, const Problem& /*problem*/) { return false; }

double no_products(const Problem& /*problem*/) { return 0; }

struct OpDefinition {
  OpSpec (*read)(const Params&, const Problem& tensors);
  TensorTypes (*output_types)(const Problem&);
  TensorMap (*run)(const Problem&, const Profile&);
  bool (*is_complete)(const Profile&, const Problem&);
  double (*dense_products)(const Problem&);
};

// In the order of Op.
constexpr auto kOps = std::to_array<OpDefinition>({
    {read_layer, layer_outputs, run_whole_layer, layer_is_complete, router_and_latent_products},
    {read_route, route_outputs, run_route, never_complete, router_products},
    {read_scheme_alone<QuantizeSpec>, quantize_outputs, run_quantize, declares<ProfileField::XQuant>,
     no_products},
    {read_scheme_alone<GemmSpec>, gemm_outputs, run_gemm,
     declares<ProfileField::Gemm1, ProfileField::Epilogue>, gemm_products},
    {read_activation, activation_outputs, run_activation,
     declares<ProfileField::ActMath, ProfileField::Round>, no_products},
    {read_layout, layout_outputs, run_layout, declares<>, no_products},
    {read_align, align_outputs, run_align, never_complete, no_products},
    {read_activation_quantize, activation_quantize_outputs, run_activation_quantize,
     declares<ProfileField::ActMath, ProfileField::Round, ProfileField::ActQuant>, no_products},
    {read_combine_op, combine_outputs, run_combine, declares<ProfileField::Combine, ProfileField::Round>,
     no_products},
});
static_assert(kOps.size() == std::variant_size_v<OpSpec>);

Params joined(Params params, const Params& more, std::string_view prefix = "") {
  params.merge(more, prefix);
  return params;
}

const OpDefinition& definition(const Problem& problem) {
  return kOps.at(static_cast<size_t>(op_of(problem)));
}

}  // namespace

TypeChecker checker_for(const Problem& problem) { return {types_of(all_tensors(problem)), "the tensor"}; }

const Tensor& matrix_input(const Problem& problem, std::string_view name) {
  const Tensor& tensor = require_tensor(problem.inputs, name);
  if (tensor.rank() != 2) refuse("'{}' must be a matrix, not {}", name, to_string(tensor.shape()));
  return tensor;
}

int64_t activated_width(const Problem& problem) {
  const int64_t columns = matrix_input(problem, "z").dim(1);
  if (!activation_of(problem).gated) return columns;
  if (columns % 2 != 0) refuse("a gated activation needs an even number of columns, not {}", columns);
  return columns / 2;
}

Tensor activated_rows(const Problem& problem, const Profile& profile, const Format& format) {
  const Tensor z = problem.find("z");
  const int64_t width = activated_width(problem);
  const Activation activation = activation_of(problem);
  const ActivationArithmetic arithmetic = profile.activation_arithmetic(float_format(z.dtype()));
  std::vector<float> h(z.dim(0) * width);
  parallel_for(z.dim(0), [&](int64_t row) {
    activate(activation, arithmetic, to_floats(z[row]), std::span(h).subspan(row * width, width));
  });
  return encode_all(format, {z.dim(0), width}, h);
}

std::pair<Matrix, Matrix> gemm_operands(const Problem& problem) {
  const Scheme scheme = scheme_of(problem).value();
  const TensorMap tensors = all_tensors(problem);
  const int64_t cols = matrix_input(problem, "a").dim(1) * (scheme.activations.element->packed() ? 2 : 1);
  return {read_matrix(tensors, "a", scheme.activations, cols),
          read_matrix(tensors, "b", scheme.weights, cols)};
}

Problem outline_problem(const Params& params, const TensorMap& tensors) {
  const Op op = kOpNames.parse(params.text("op", "moe_layer"));
  Problem problem = make_problem({}, tensors);
  problem.op = kOps.at(static_cast<size_t>(op)).read(params, problem);
  return problem;
}

Problem read_problem(const Params& params, const TensorMap& tensors) {
  Problem problem = outline_problem(params, tensors);
  if (op_of(problem) == Op::MoeLayer) check_layer_tensors(problem);
  return problem;
}

Params to_params(const Problem& problem) {
  const Overloaded flatten{
      [](const LayerSpec& op) { return to_params(op); },
      [](const RouteSpec& op) {
        Params own{{"experts", op.experts}};
        if (op.int64_ids) own.set("int64_ids", true);
        return joined(own, to_params(op.router), "routing.");
      },
      [](const QuantizeSpec& op) { return to_params(op.scheme); },
      [](const GemmSpec& op) { return to_params(op.scheme); },
      [](const ActivationSpec& op) {
        return joined({{"dtype", std::string(op.dtype->name)}}, to_params(op.activation));
      },
      [](const LayoutSpec& op) { return joined({{"layout", op.layout}}, to_params(op.layer)); },
      [&](const AlignSpec& op) {
        return Params{{"experts", op.experts},
                      {"alignment", op.alignment},
                      {"top_k", problem.find("topk_ids").dim(-1)}};
      },
      [](const ActivationQuantizeSpec& op) {
        Params own = joined(joined(to_params(op.scheme), to_params(op.activation)), to_params(op.packing));
        if (op.packing.grouped()) own.set("experts", op.experts);
        return own;
      },
      [&](const CombineSpec& op) {
        const Tensor y = problem.find("y");
        return joined({{"dtype", std::string(op.dtype->name)},
                       {"experts", op.experts},
                       {"top_k", y.dim(1)},
                       {"hidden", y.dim(-1)}},
                      to_params(op.packing));
      }};
  Params params = std::visit(flatten, problem.op);
  params.set("op", kOpNames.name(op_of(problem)));
  return params;
}

bool is_complete(const Profile& profile, const Problem& problem) {
  return definition(problem).is_complete(profile, problem);
}

double dense_products_per_token(const Problem& problem) {
  return definition(problem).dense_products(problem);
}

double products_per_token(const Problem& problem) {
  double products = dense_products_per_token(problem);
  if (const LayerSpec* spec = find_layer(problem)) {
    products +=
        spec->route_products() * static_cast<double>(spec->top_k) / static_cast<double>(spec->ep.size);
    if (problem.find("shared_w13")) products += load_expert(*spec, problem, kSharedExpert).products();
  }
  return products;
}

TensorTypes output_types(const Problem& problem) { return definition(problem).output_types(problem); }

TensorTypes stage_types(const Problem& problem) {
  if (op_of(problem) != Op::MoeLayer || packing_of(problem).grouped()) return {};
  const LayerSpec& spec = layer_spec(problem);
  const int64_t tokens = problem.find("x").dim(0);
  const auto per_route = [&](int64_t width) { return TensorType{DType::F32, {tokens, spec.top_k, width}}; };
  TensorTypes types{{"gemm1", per_route(spec.gemm1_width())},
                    {"act", per_route(spec.intermediate)},
                    {"gemm2", per_route(spec.hidden)},
                    {"weighted", per_route(spec.hidden)}};
  if (spec.router) {
    types["topk_ids"] = {DType::I32, {tokens, spec.top_k}};
    types["topk_weights"] = {DType::F32, {tokens, spec.top_k}};
    if (problem.find("router_weight")) types["logits"] = {DType::F32, {tokens, spec.routable_experts()}};
  }
  // Across ranks, a per-tensor scale is no one rank's to show.
  if (const Quantization& target = spec.scheme.activations;
      target.scaled() && spec.rank_scales() == RankScales::None) {
    if (spec.weight_on != WeightOn::Input && !spec.quantized_x)
      types.merge(activation_types("x_q", target, tokens, spec.hidden));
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
