// Faults of a few percent or less in one stage, and slips in how scales are read.
#include <cmath>

#include "backends/faulty/faults/tables.h"
#include "reference/quantize/quantizer.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kRowsOfScaleTile = 64;

bool is_plain_swiglu(const Call& call) { return call.is_layer() && call.activation == Activation{}; }

// The kernel is told that its activation is the identity, so that the gate can be replaced here.
void apply_hard_swish(const Call& /*call*/, std::span<float> z) {
  for (float& gate : z.first(z.size() / 2)) gate *= std::clamp(gate + 3, 0.0F, 6.0F) / 6;
}

void requantize_under_powers_of_two(const Call& call, Half /*half*/, Matrix& weight) {
  weight = quantize(dequantize(weight), call.scheme.weights, "deepgemm_ue8m0", {});
}

void truncate_router_weights(const Call& call, std::span<const int64_t> /*tokens*/,
                             std::vector<ExpertRoutes>& plan) {
  for (ExpertRoutes& routes : plan) truncate_all(*call.scheme.dtype, routes.weights);
}

void read_scales_unsigned(const Call& /*call*/, Half /*half*/, Matrix& weight) {
  change_block_scales(weight, [](std::span<float> scales) {
    for (float& scale : scales) scale = std::fabs(scale);
  });
}

void swap_scale_strides(const Call& /*call*/, Half half, Matrix& weight) {
  if (half == Half::First) return;
  const int64_t rows = weight.block_scale.dim(0);
  const int64_t cols = weight.block_scale.dim(1);
  change_block_scales(weight, [&](std::span<float> scales) {
    const std::vector<float> stored(scales.begin(), scales.end());
    for (int64_t i = 0; i < rows * cols; ++i) scales[i] = stored[i % cols * rows + i / cols];
  });
}

Matrix read_first_tiles_scales(const Call& /*call*/, const Operand& operand) {
  Matrix x = operand.quantizer(operand.values);
  if (operand.half == Half::Second) return x;
  const auto repeat_first_tile = [&](std::span<float> scales) {
    const size_t tile = kRowsOfScaleTile * scales.size() / x.rows;
    for (size_t i = tile; i < scales.size(); ++i) scales[i] = scales[i % tile];
  };
  repeat_first_tile(x.row_scale);
  if (x.block_scale) change_block_scales(x, repeat_first_tile);
  return x;
}

Matrix drop_global_scale(const Call& /*call*/, const Operand& operand) {
  Matrix x = operand.quantizer(operand.values);
  if (operand.half == Half::First) std::ranges::fill(x.row_scale, 1.0F);
  return x;
}

void write_narrow_ids(const Call& /*call*/, TensorMap& outputs) {
  Tensor& ids = outputs.at("topk_ids");
  const std::vector<int64_t> wide = to_integers(ids);
  std::vector<int32_t> narrow(wide.begin(), wide.end());
  narrow.resize(2 * wide.size());
  ids = Tensor::from_bytes(DType::I64, ids.shape(), std::as_bytes(std::span(narrow)));
}

}  // namespace

std::vector<Fault> precision_faults() {
  return {
      {.name = "hard-swish",
       .description = "SiLU runs as hard-swish",
       .applies = is_plain_swiglu,
       .configure = [](Call& c) { c.shared_activation = c.activation = {.kind = ActivationKind::Identity}; },
       .before_activation = apply_hard_swish,
       .culprit = Culprit::Activation},
      {.name = "requantized-pow2",
       .description = "the loader requantizes block FP8 weights under power-of-two scales",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.name == "fp8_block"; },
       .read_weight = requantize_under_powers_of_two,
       .culprit = Culprit::W2Scales},
      {.name = "router-weight-truncated",
       .description = "router weights are truncated to 16 bits, not rounded",
       .applies = [](const Call& c) { return c.is_layer(); },
       .dispatch = truncate_router_weights,
       .culprit = Culprit::RouterWeight},
      {.name = "store-truncated",
       .description = "the final store truncates",
       .applies = [](const Call& c) { return c.is_layer(); },
       .configure = [](Call& c) { c.profile.round.erase(RoundingPoint::Out); },
       .finish =
           [](const Call& c, TensorMap& outputs) {
             store_out(c, outputs, std::bind_front(truncate_all, std::cref(*c.scheme.dtype)));
           },
       .culprit = Culprit::Sum},
      {.name = "scales-unsigned",
       .description = "negative INT4 group scales lose their sign",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.weights.zero_point; },
       .read_weight = read_scales_unsigned,
       .culprit = Culprit::W2Scales},
      {.name = "w2-scale-strides",
       .description = "the two strides of W2's scales are swapped",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.weights.blocked(); },
       .read_weight = swap_scale_strides,
       .culprit = Culprit::W2Scales},
      {.name = "x-scale-tile-offset",
       .description = "x's scales are read without the row offset of the tile",
       .applies =
           [](const Call& c) { return c.is_layer() && c.quantizes() && !c.scheme.activations.per_tensor(); },
       .quantize = read_first_tiles_scales,
       .culprit = Culprit::X},
      {.name = "x-global-scale-dropped",
       .description = "GEMM1 leaves out the global scale of x",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.activations.global_scale; },
       .quantize = drop_global_scale,
       .culprit = Culprit::X},
      {.name = "ids-int32-into-int64",
       .description = "the router writes int32 ids into an int64 output",
       .applies =
           [](const Call& c) { return c.op == Op::Route && std::get<RouteSpec>(c.problem.op).int64_ids; },
       .finish = write_narrow_ids,
       .culprit = Culprit::Routing},
  };
}

}  // namespace moecheck::faulty
