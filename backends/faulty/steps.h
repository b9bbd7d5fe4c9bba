// The model kernel's steps: each is the fault's if it has one, and else the plain one.
#pragma once

#include "backends/faulty/fault.h"

namespace moecheck::faulty {

struct Steps {
  const Fault& fault;
  const Call& call;

  Routing route() const;
  Matrix quantize(const Operand& operand) const;
  std::vector<float> multiply(Half half, const Matrix& a, Matrix b, std::span<const float> bias) const;
  // Computes h from `rows` rows of z, and rounds it to `dtype`.
  Tensor activate(const Activation& activation, const Format& dtype, std::span<float> z, int64_t rows) const;
};

Tensor run_layer_steps(const Steps& steps);

}  // namespace moecheck::faulty
