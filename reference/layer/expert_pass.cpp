#include "reference/layer/expert_pass.h"

#include <algorithm>

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {

std::vector<float> route_weights(const Profile& profile, const Format& dtype, std::vector<float> weights) {
  if (profile.rounds(RoundingPoint::Weight)) round_all(dtype, weights);
  return weights;
}

ExpertPass::ExpertPass(const LayerSpec& spec, const ExpertRoutes& routes, Expert expert,
                       const LayerOptions& options, TensorAmax amax, StageSink sink)
    : spec_(spec),
      routes_(routes),
      expert_(std::move(expert)),
      options_(options),
      amax_(amax),
      sink_(std::move(sink)) {}

std::vector<float> ExpertPass::run(std::span<const RouteStep> steps, std::vector<float> rows) {
  rows_ = std::move(rows);
  for (const RouteStep& next : steps) std::visit([this](const auto& step) { apply(step); }, next);
  return std::move(rows_);
}

std::vector<float> ExpertPass::run(std::span<const RouteStep> steps, Matrix quantized) {
  quantized_ = std::move(quantized);
  return run(steps, std::vector<float>());
}

void ExpertPass::weigh(std::span<float> rows) const {
  const size_t cols = rows.size() / routes_.weights.size();
  for (size_t route = 0; route < routes_.weights.size(); ++route) {
    const float weight = routes_.weights[route];
    for (float& value : rows.subspan(route * cols, cols)) value *= weight;
  }
}

void ExpertPass::apply(const step::WeighInput&) {
  weigh(rows_);
  round_all(*spec_.scheme.dtype, rows_);
}

void ExpertPass::apply(const step::Quantize& step) {
  InputQuantizer quantizer = step.quantizer;
  if (quantizer.needs_tensor_amax()) {
    const std::optional<float> amax = amax_.at(static_cast<size_t>(step.half));
    quantizer.tensor_amax = amax ? *amax : largest_magnitude(rows_);
  }
  const Tensor rows = encode_all(*step.from, {routes_.size(), width()}, rows_);
  const auto& hook = options_.hooks.quantize;
  quantized_ = hook ? hook(step.half, rows, quantizer) : quantizer(rows);
}

void ExpertPass::apply(const step::Multiply& step) {
  const bool first = step.half == Half::First;
  const Matrix& matrix = first ? expert_.w13 : expert_.w2;
  const std::vector<float>& bias = first ? expert_.b13 : expert_.b2;
  weighed_in_epilogue_ = step.takes_weight;
  if (const auto& hook = options_.hooks.multiply) {
    rows_ = hook(step.half, quantized_, matrix, bias);
    if (step.takes_weight) weigh(rows_);
    if (step.projection.round_result) round_all(*spec_.scheme.dtype, rows_);
    return;
  }
  const std::optional<StreamK>& stream_k = step.projection.gemm.stream_k;
  const std::vector<CutTile> tiles =
      stream_k ? cut_tiles(*stream_k, routes_, matrix) : std::vector<CutTile>();
  rows_ = project(step.projection, quantized_, matrix, bias,
                  step.takes_weight ? std::span(routes_.weights) : std::span<const float>(), tiles);
  // Such an epilogue never forms this stage.
  if (!first && step.takes_weight && wants(Stage::Gemm2))
    sink_.take(Stage::Gemm2, project(step.projection, quantized_, matrix, bias, {}, tiles));
}

void ExpertPass::apply(const step::WeighGemm1&) {
  if (!weighed_in_epilogue_) weigh(rows_);
}

void ExpertPass::apply(const step::Requantize& step) {
  const InputQuantizer quantizer = input_quantizer(find_scheme(step.extra.scheme), step.extra.variant);
  rows_ = to_floats(dequantize(quantizer(f32_tensor({routes_.size(), width()}, rows_))));
}

void ExpertPass::apply(const step::Activate& step) {
  if (const auto& hook = options_.hooks.activate) {
    rows_ = hook(routes_, rows_);
    return;
  }
  const int64_t z_width = width();
  const int64_t h_width = z_width / (spec_.activation.gated ? 2 : 1);
  std::vector<float> h(routes_.size() * h_width);
  parallel_for(routes_.size(), [&](int64_t route) {
    activate(step.activation, step.arithmetic, std::span(rows_).subspan(route * z_width, z_width),
             std::span(h).subspan(route * h_width, h_width));
  });
  rows_ = std::move(h);
}

void ExpertPass::apply(const step::WeighAct& step) {
  if (step.rounds_first) round_all(*spec_.scheme.dtype, rows_);
  weigh(rows_);
}

void ExpertPass::apply(const step::WeighOutput& step) {
  weight_pending_ = step.by_sum;
  if (!step.by_sum && !weighed_in_epilogue_) weigh(rows_);
  if (!step.by_sum || !wants(Stage::Weighted)) return;
  // The sum never forms these products, so the stage shows them rounded to fp32.
  std::vector<float> shown = rows_;
  weigh(shown);
  sink_.take(Stage::Weighted, shown);
}

void ExpertPass::apply(const step::Store& step) {
  if (step.rounds) round_all(*spec_.scheme.dtype, rows_);
  if (options_.tap) options_.tap(kStageNames.name(step.stage), routes_, rows_);
  if (wants(step.stage)) sink_.take(step.stage, rows_);
}

}  // namespace moecheck
