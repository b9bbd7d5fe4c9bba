#include "reference/layer/token_pass.h"

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

struct TokenPass {
  void operator()(const step::Round& step) {
    if (step.rounds) round_all(dtype, values);
  }

  void operator()(const step::Scale& step) {
    for (float& value : values) value *= step.factor;
  }

  const Format& dtype;
  Shape shape;
  std::vector<float> values;
};

}  // namespace

Tensor run_token_steps(std::span<const TokenStep> steps, const Format& dtype, const Tensor& rows) {
  TokenPass pass{dtype, rows.shape(), to_floats(rows)};
  for (const TokenStep& next : steps) std::visit(pass, next);
  return f32_tensor(pass.shape, pass.values);
}

}  // namespace moecheck
