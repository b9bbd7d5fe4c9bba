#include "harness/identify/expert_steps.h"

#include <algorithm>

#include "reference/formats/convert.h"
#include "reference/layer/expert_pass.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

Matrix step_operand(InputQuantizer quantizer, const Format& format, int64_t rows,
                    std::span<const float> values) {
  if (quantizer.needs_tensor_amax()) quantizer.tensor_amax = largest_magnitude(values);
  return quantizer(encode_all(format, {rows, std::ssize(values) / rows}, values));
}

std::vector<float> activation_step(const Activation& activation, const ActivationArithmetic& arithmetic,
                                   std::span<const float> z, int64_t rows) {
  const size_t z_width = z.size() / rows;
  const size_t width = activation.gated ? z_width / 2 : z_width;
  std::vector<float> h(rows * width);
  for (int64_t row = 0; row < rows; ++row)
    activate(activation, arithmetic, z.subspan(row * z_width, z_width),
             std::span(h).subspan(row * width, width));
  return h;
}

// So many rows, from as near `first` as their scales allow.
void keep_rows(Matrix& weights, std::vector<float>& bias, int64_t first, int64_t count) {
  first -= first % weights.block_rows;
  const int64_t end = std::min(first + count, weights.rows);
  weights = slice_rows(weights, first, end);
  if (!bias.empty()) bias = {bias.begin() + first, bias.begin() + end};
}

}  // namespace

bool same_step(ExpertStep step, const Profile& one, const Profile& other) {
  if (step == ExpertStep::Activation)
    return one.act_math == other.act_math && one.gemm1_quant == other.gemm1_quant;
  if (one.epilogue != other.epilogue) return false;
  return step == ExpertStep::First ? one.x_quant == other.x_quant && one.gemm1 == other.gemm1
                                   : one.act_quant == other.act_quant && one.gemm2 == other.gemm2;
}

ExpertSteps::ExpertSteps(const ProbeLayer& layer, const Probe& probe)
    : problem_(layer.models(with_token(probe, 0)).front()),
      spec_(layer_spec(problem_)),
      expert_(load_expert(spec_, problem_, 0)) {
  for (const ProbeToken& token : probe.tokens) {
    x_.insert(x_.end(), token.x.begin(), token.x.end());
    weights_.push_back(token.routes.back().weight);
  }
}

ExpertSteps::ExpertSteps(Problem problem)
    : problem_(std::move(problem)),
      spec_(layer_spec(problem_)),
      expert_(load_expert(spec_, problem_, to_integers(problem_.find("topk_ids")[0]).back())),
      x_(to_floats(problem_.find("x")[0])),
      weights_{to_floats(problem_.find("topk_weights")[0]).back()} {}

void ExpertSteps::keep_few_columns() {
  constexpr int64_t kColumns = 32;
  // Probes that cancel in GEMM1 do so in u.
  keep_rows(expert_.w13, expert_.b13, expert_.w13.rows - spec_.intermediate, kColumns);
  keep_rows(expert_.w2, expert_.b2, 0, kColumns);
}

std::vector<float> ExpertSteps::run(ExpertStep step, const Profile& profile, const std::vector<float>& input,
                                    StepResult result) const {
  const Format& dtype = *spec_.scheme.dtype;
  const int64_t rows = std::ssize(weights_);
  const bool rounded = result == StepResult::Rounded;
  ExpertArithmetic steps = expert_arithmetic(profile, spec_, problem_, spec_.scheme);
  if (!rounded) {
    for (Projection* gemm : {&steps.first, &steps.second}) gemm->round_result = gemm->round_bias = false;
    steps.activation.round_function = steps.activation.round_steps = false;
  }
  if (step == ExpertStep::First)
    return project(steps.first, step_operand(steps.x, dtype, rows, input), expert_.w13, expert_.b13, {});
  if (step == ExpertStep::Activation) {
    Tensor z = f32_tensor({rows, spec_.gemm1_width()}, input);
    if (const auto& extra = profile.gemm1_quant)
      z = dequantize(InputQuantizer{find_scheme(extra->scheme).activations, extra->variant}(z));
    std::vector<float> h = activation_step(spec_.activation, steps.activation, z.values<float>(), rows);
    if (rounded && steps.round_act) round_all(dtype, h);
    return h;
  }
  const std::vector<float> weights = route_weights(profile, dtype, weights_);
  std::vector<float> y =
      project(steps.second, step_operand(steps.act, steps.round_act ? dtype : kF32, rows, input), expert_.w2,
              expert_.b2, weights);
  for (int64_t row = 0; row < rows && !steps.second.takes_router_weight(); ++row) {
    for (float& value : std::span(y).subspan(row * expert_.w2.rows, expert_.w2.rows)) value *= weights[row];
  }
  if (rounded) round_all(dtype, y);
  return y;
}

}  // namespace moecheck
