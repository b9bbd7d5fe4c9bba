#include "backends/faulty/call.h"

#include <algorithm>

#include "reference/quantize/quantizer.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kChunkValues = int64_t{1} << 23;
constexpr int64_t kSpareFloats = 4096;

Profile plain_profile(const Call& call) {
  const GemmArithmetic gemm{.unit = "f32_fma", .scaling = Scaling::Row};
  const std::string quantizer = default_activation_quantizer(call.scheme.activations, call.has("x_scale"));
  return {.name = "faulty",
          .round = {RoundingPoint::Gemm1, RoundingPoint::Act, RoundingPoint::Weighted, RoundingPoint::Out},
          .combine = Combine::F32,
          .gemm1 = gemm,
          .gemm2 = gemm,
          .x_quant = quantizer,
          .act_quant = call.op == Op::ActivationQuantize ? "" : quantizer};
}

}  // namespace

Call::Call(Problem given, Surroundings around)
    : problem(std::move(given)), surroundings(std::move(around)), op(op_of(problem)) {
  scheme = scheme_of(problem).value_or(Scheme());
  router = router_of(problem);
  shared_activation = activation = activation_of(problem);
  if (is_layer() || op == Op::Layout) layer = layer_spec(problem);
  if (is_layer()) shared_activation = layer.shared_activation();
  if (op == Op::Layout) layout = std::get<LayoutSpec>(problem.op).layout;
  for (const char* name : {"topk_ids", "x", "logits", "z", "a"}) {
    if (const Tensor input = problem.find(name)) tokens = input.dim(0);
  }
  profile = plain_profile(*this);
}

bool Call::has(std::string_view tensor) const {
  return problem.find(tensor) || (problem.experts && problem.experts->types().contains(tensor));
}

int64_t Call::chunk_tokens() const {
  const int64_t per_token = (layer.top_k + 1) * std::max({layer.hidden, layer.gemm1_width(), int64_t{1}});
  return std::max<int64_t>(std::min(tokens, kChunkValues / per_token), 1);
}

int64_t Call::workspace_floats() const {
  return (is_layer() ? chunk_tokens() * (layer.top_k + 1) * layer.hidden : 0) + kSpareFloats;
}

float Call::leftover(int64_t index) const {
  return surroundings.workspace.last(kSpareFloats)[index % kSpareFloats];
}

}  // namespace moecheck::faulty
