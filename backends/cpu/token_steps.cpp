#include "token_steps.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "dispatch.h"
#include "grouped_rows.h"
#include "parts.h"

namespace cpu_backend {
namespace {

bool is_latent(const Call& call) { return moecheck_find_param(&call, "latent") != nullptr; }

Rows linear(const Call& call, const std::string& name, const Rows& inputs) {
  Rows rows = project(inputs, Operand(call, name, {}, inputs.width));
  const std::vector<float> bias = load_all(moecheck_input(&call, (name + "_bias").c_str()));
  for (int64_t row = 0; row < rows.count && !bias.empty(); ++row)
    std::ranges::transform(rows[row], bias, rows[row].begin(), std::plus());
  return rows;
}

void normalize(std::span<float> row, std::span<const float> gains, float eps) {
  float squares = 0;
  for (const float value : row) squares += value * value;
  const float factor = 1 / std::sqrt(squares / static_cast<float>(row.size()) + eps);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factor * gains[i];
}

}  // namespace

float routed_scale(const Call& call) { return static_cast<float>(moecheck_real(&call, "routed_scale", 1)); }

bool adds_shared_last(const Call& call) {
  if (moecheck_input(&call, "x_q") != nullptr) return false;  // such a layer has no shared expert
  return (routed_scale(call) != 1 || is_latent(call) || travels_in_fp8(call)) &&
         moecheck_int(&call, "shared_fused", 0) == 0;
}

Rows routed_inputs(const Call& call) {
  if (const DLTensor* codes = moecheck_input(&call, "x_q"))
    return GroupedRows(call, *codes)
        .load_quantized(read_scheme(call).activations, moecheck_int(&call, "hidden", 0));
  const DLTensor& x = required_input(call, "x");
  if (!is_latent(call)) return load_rows(x);
  Rows rows = linear(call, "latent_down", load_rows(x));
  round_each(float_type(x), rows.values);
  return rows;
}

Rows finish_routed(const Call& call, Rows sums) {
  const float scale = routed_scale(call);
  for (float& value : sums.values) value *= scale;
  if (!is_latent(call)) return sums;
  const std::vector<float> gains = load_all(moecheck_input(&call, "latent_norm"));
  const auto eps = static_cast<float>(moecheck_real(&call, "latent_eps", 0));
  for (int64_t row = 0; row < sums.count && !gains.empty(); ++row) normalize(sums[row], gains, eps);
  round_each(float_type(required_input(call, "x")), sums.values);
  return linear(call, "latent_up", sums);
}

void add_zero_experts(const Call& call, const Choices& choices, Rows& sums) {
  if (moecheck_int(&call, "zero_experts", 0) == 0 || moecheck_int(&call, "tp_rank", 0) != 0) return;
  const int64_t experts = moecheck_int(&call, "experts", 0);
  const Rows x = load_rows(required_input(call, "x"));
  for (int64_t position = 0; position < std::ssize(choices.ids); ++position) {
    if (choices.ids[position] < experts) continue;
    const int64_t token = position / choices.slots;
    for (int64_t c = 0; c < x.width; ++c) sums[token][c] += choices.weights[position] * x[token][c];
  }
}

void add_rows(const Rows& terms, Rows& sums) {
  std::ranges::transform(sums.values, terms.values, sums.values.begin(), std::plus());
}

}  // namespace cpu_backend
