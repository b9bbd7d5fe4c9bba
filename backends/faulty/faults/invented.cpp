// Faults that nobody reported. They show whether the suites cover classes of faults, or only the known ones.
#include <cmath>

#include "backends/faulty/faults/rescale.h"
#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kTileDepth = 64;
constexpr int64_t kTileHeight = 128;

std::vector<float> skip_ragged_tile(const Call& call, const Product& product) {
  const int64_t whole_tiles = product.a.cols / kTileDepth * kTileDepth;
  if (whole_tiles == 0 || whole_tiles == product.a.cols) return plain_product(call, product);
  std::vector<float> result = partial_product(call, product, 0, whole_tiles);
  add_bias(product, result);
  return result;
}

std::vector<float> drop_last_row_of_tiles(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, product);
  for (int64_t row = kTileHeight - 1; row < product.a.rows; row += kTileHeight)
    std::fill_n(result.begin() + row * product.b.rows, product.b.rows, 0.0F);
  return result;
}

std::vector<float> truncate_second_product(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, product);
  if (product.half == Half::Second) truncate_all(*call.scheme.dtype, result);
  return result;
}

Matrix scale_h_per_token(const Call& /*call*/, const Operand& operand) {
  if (operand.half == Half::First) return operand.quantizer(operand.values);
  return quantize_rescaled(operand, [](const GroupQuantizer& quantizer, const Group& group) {
    return quantizer.scale_for(group.row_amax);
  });
}

void swap_nibbles(const Call& /*call*/, Half /*half*/, Matrix& weight) {
  weight.codes = weight.codes.clone();
  for (std::byte& pair : weight.codes.mutable_bytes()) pair = pair << 4 | pair >> 4;
}

void accumulate_narrowly(Call& call) {
  GemmArithmetic& gemm = call.profile.gemm1;
  gemm.splits = ceil_div(call.layer.hidden, kTileDepth);
  gemm.narrow_splits = true;
}

void drop_repeated_routes(const Call& /*call*/, const TokenSum& sum) {
  const std::span<Term> terms = sum.routed();
  for (auto term = terms.begin(); term != terms.end(); ++term) {
    const auto same = [&](const Term& other) {
      return !other.values.empty() && other.expert == term->expert;
    };
    if (std::any_of(terms.begin(), term, same)) *term = {};
  }
}

void clamp_gate_below(const Call& call, std::span<float> z) {
  for (float& gate : z.first(z.size() / 2)) gate = std::max(gate, -*call.activation.limit);
}

}  // namespace

std::vector<Fault> invented_faults() {
  return {
      {.name = "last-k-tile-skipped",
       .description = "a ragged last tile of the inner dimension is skipped",
       .applies =
           [](const Call& c) {
             return c.is_layer() &&
                    (c.layer.hidden % kTileDepth != 0 || c.layer.intermediate % kTileDepth != 0);
           },
       .multiply = skip_ragged_tile},
      {.name = "last-row-dropped",
       .description = "the last row of each full 128-row tile is dropped",
       .applies = [](const Call& c) { return c.multiplies() && c.tokens >= kTileHeight; },
       .multiply = drop_last_row_of_tiles,
       .culprit = Culprit::Dispatch},
      {.name = "act-truncated",
       .description = "the activation is truncated to 16 bits, not rounded",
       .applies = [](const Call& c) { return c.is_layer() && !c.quantizes(); },
       .after_activation = [](const Call& c, std::span<float> h) { truncate_all(*c.scheme.dtype, h); },
       .culprit = Culprit::H},
      {.name = "gemm2-truncated",
       .description = "GEMM2's result is truncated to 16 bits, not rounded",
       .applies = [](const Call& c) { return c.is_layer(); },
       .multiply = truncate_second_product,
       .culprit = Culprit::Gemm2},
      {.name = "act-codes-truncated",
       .description = "the intermediate's quantizer truncates",
       .applies = [](const Call& c) { return c.is_layer() && c.quantizes(); },
       .configure = [](Call& c) { c.profile.act_quant += "/round=truncate"; },
       .culprit = Culprit::H},
      {.name = "act-scale-per-token",
       .description = "the intermediate has one scale for each token, not for each group",
       .applies = [](const Call& c) { return c.is_layer() && c.scheme.activations.blocked(); },
       .quantize = scale_h_per_token,
       .culprit = Culprit::H},
      {.name = "nibbles-swapped",
       .description = "4-bit weights are read high nibble first",
       .applies = [](const Call& c) { return c.multiplies() && c.scheme.weights.element->packed(); },
       .read_weight = swap_nibbles},
      {.name = "zero-points-ignored",
       .description = "INT4 zero points are taken to be 8",
       .applies = [](const Call& c) { return c.has("w13_zero") && c.is_layer(); },
       .read_weight =
           [](const Call& /*call*/, Half /*half*/, Matrix& weight) {
             weight.zero = Tensor::from_values(DType::U8, weight.zero.shape(),
                                               std::vector<uint8_t>(weight.zero.size(), 8));
           },
       .culprit = Culprit::W2Codes},
      {.name = "bias-first-rank-only",
       .description = "GEMM1's bias, like GEMM2's, is added on the first tensor-parallel rank only",
       .applies = [](const Call& c) { return c.layer.tp.index > 0 && c.has("b13"); },
       .load = [](const Call& /*call*/, const ExpertRoutes& /*routes*/,
                  Expert& expert) { expert.b13.clear(); }},
      {.name = "accumulator-16bit",
       .description = "GEMM1's accumulator is rounded to 16 bits after every tile",
       .applies = [](const Call& c) { return c.is_layer() && c.layer.hidden > kTileDepth; },
       .configure = accumulate_narrowly,
       .culprit = Culprit::Gemm1},
      {.name = "repeated-id-dropped",
       .description = "an expert that a token names twice is counted once",
       .applies = [](const Call& c) { return c.is_layer() && !c.router && c.layer.top_k > 1; },
       .sum = drop_repeated_routes},
      {.name = "gate-clamped-below",
       .description = "the gate is clamped below as well as above",
       .applies = [](const Call& c) { return c.is_layer() && c.activation.gated && c.activation.limit; },
       .before_activation = clamp_gate_below,
       .culprit = Culprit::Activation},
      {.name = "gelu-by-tanh",
       .description = "GELU runs as its tanh approximation",
       .applies = [](const Call& c) { return c.is_layer() && c.activation.kind == ActivationKind::Gelu; },
       .configure = [](Call& c) { c.activation.kind = ActivationKind::GeluTanh; },
       .culprit = Culprit::Activation},
      {.name = "static-scale-ignored",
       .description = "a dynamic scale takes the place of the intermediate's static one",
       .applies =
           [](const Call& c) {
             return c.is_layer() && c.scheme.activations.per_tensor() && c.has("act_scale");
           },
       .configure =
           [](Call& c) {
             c.problem.weights.erase("act_scale");
             c.profile.act_quant.clear();
           },
       .culprit = Culprit::H},
  };
}

}  // namespace moecheck::faulty
