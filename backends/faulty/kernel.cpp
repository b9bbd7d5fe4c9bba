#include "backends/faulty/kernel.h"

#include "backends/faulty/steps.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/ops/quantize_results.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck::faulty {
namespace {

TensorMap quantize_alone(const Steps& steps) {
  const Call& call = steps.call;
  const Tensor x = call.problem.find("x");
  InputQuantizer quantizer = input_quantizer(call.scheme, call.profile.x_quant, call.problem.find("x_scale"));
  quantizer.tensor_amax = largest_magnitude(to_floats(x));
  const TensorMap tensors =
      write_activation(steps.quantize({Half::First, x, quantizer}), "q", call.scheme.activations);
  return quantize_results(tensors, call.scheme.activations);
}

TensorMap run_steps(const Steps& steps) {
  const Call& call = steps.call;
  switch (call.op) {
    case Op::MoeLayer:
      return {{"out", run_layer_steps(steps)}};
    case Op::Route:
      return route_results(std::get<RouteSpec>(call.problem.op), steps.route());
    case Op::Quantize:
      return quantize_alone(steps);
    case Op::Gemm: {
      const auto [a, b] = gemm_operands(call.problem);
      return {{"out", f32_tensor({a.rows, b.rows}, steps.multiply(Half::First, a, b, {}))}};
    }
    case Op::Activation: {
      const Tensor given = call.problem.find("z");
      std::vector<float> z = to_floats(given);
      if (z.empty()) break;
      return {{"out", steps.activate(call.activation, float_format(given.dtype()), z, call.tokens)}};
    }
    case Op::Layout:
    case Op::Align:
    case Op::ActivationQuantize:
    case Op::Combine:
      break;
  }
  return run_op(call.problem, call.profile);
}

}  // namespace

std::vector<float> plain_product(const Call& call, const Product& product) {
  const Projection projection{
      product.half == Half::First ? call.profile.gemm1 : call.profile.gemm2, {}, call.scheme.dtype};
  return project(projection, product.a, product.b, product.bias, {});
}

Routing Steps::route() const {
  if (!call.router) return layer_routing(call.layer, call.problem);
  const Tensor logits = router_logits(*call.router, call.problem);
  return fault.route != nullptr ? fault.route(call, logits)
                                : moecheck::route(*call.router, logits, call.problem);
}

Matrix Steps::quantize(const Operand& operand) const {
  const bool replaced =
      fault.quantize != nullptr && operand.quantizer.quantization == call.scheme.activations;
  return replaced ? fault.quantize(call, operand) : operand.quantizer(operand.values);
}

std::vector<float> Steps::multiply(Half half, const Matrix& a, Matrix b, std::span<const float> bias) const {
  // A shared expert in another scheme is another kernel's work.
  const bool ours = b.format == call.scheme.weights.element;
  if (ours && fault.read_weight != nullptr) fault.read_weight(call, half, b);
  return (ours && fault.multiply != nullptr ? fault.multiply : plain_product)(call, {half, a, b, bias});
}

Tensor Steps::activate(const Activation& activation, const Format& dtype, std::span<float> z,
                       int64_t rows) const {
  const int64_t z_width = std::ssize(z) / rows;
  const int64_t width = z_width / (activation.gated ? 2 : 1);
  std::vector<float> h(rows * width);
  parallel_for(rows, [&](int64_t row) {
    const std::span<float> from = z.subspan(row * z_width, z_width);
    const std::span<float> to = std::span(h).subspan(row * width, width);
    if (fault.before_activation != nullptr) fault.before_activation(call, from);
    moecheck::activate(activation, {call.profile.act_math, &dtype}, from, to);
    if (fault.after_activation != nullptr) fault.after_activation(call, to);
  });
  return encode_all(dtype, {rows, width}, h);
}

TensorMap run_kernel(const Fault& fault, Call call) {
  call.mutation = fault.mutation;
  const Fault& acting = fault.applies(call) ? fault : control_for(fault);
  std::vector<float> fresh_memory;
  if (call.surroundings.workspace.empty()) {
    fresh_memory.resize(call.workspace_floats());
    call.surroundings.workspace = fresh_memory;
  }

  if (acting.configure != nullptr) acting.configure(call);
  TensorMap outputs = run_steps({acting, call});
  if (acting.finish != nullptr) acting.finish(call, outputs);
  return outputs;
}

}  // namespace moecheck::faulty
