// How exact a profile's formula of the activation must be.
#pragma once

#include "reference/functions/activation.h"

namespace moecheck {

// A sigmoid's error is absolute, since 0.5 tanh(a / 2) + 0.5 cancels. NVIDIA's tanh.approx is off by up to
// 2^-17, which makes half of this. It is exact from 8 on.
inline constexpr float kSigmoidError = 0x1p-17F;
// The sigmoid's error where the function is evaluated in 16 bits, which must be declared.
inline constexpr float kNarrowSigmoidError = 0x1p-7F;

// The most by which f(g) is off, beyond a few fp32 ulps, as a share of |g|. Roundings to the dtype do not
// count.
float formula_error(const Activation& activation, const ActivationArithmetic& arithmetic);

}  // namespace moecheck
