// What a probe's tokens and weights agree on.
//
// Each run of 16 columns of x holds an anchor, two carriers, two gate values and data. The anchor is the
// run's largest value, chosen so that every legal quantizer gives it the scale 1. A gate is 4 times the sum
// of the carriers, 32, where SiLU is the identity in fp32. So h is 32 times an up value, which is one data
// column times a small weight. Every 16th value of h is an anchor too. A probe departs from this plain layer
// in one stage.
#pragma once

#include "cases/generate/recipe.h"

namespace moecheck {

// No scheme shares a scale among fewer activations.
inline constexpr int64_t kProbeRun = 16;
enum class ProbeColumn : uint8_t { Anchor, Carrier, SecondCarrier, CoarseGate, FineGate, FirstData };
inline constexpr float kProbeCarrier = 4;

// The anchor of x.
float probe_anchor(const Scheme& scheme);
Tensor probe_tokens(const CaseLine& line);
std::unique_ptr<MatrixRecipe> probe_matrix(const CaseLine& line, int64_t expert, Part part);

}  // namespace moecheck
