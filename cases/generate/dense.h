// Dense data: the default, and the hard kinds.
#pragma once

#include "cases/generate/recipe.h"

namespace moecheck {

std::shared_ptr<const LayerRecipe> dense_layer(const CaseLine& line);
// "a" and "b" of a `gemm`, with their scales, into tensors of the right types.
void write_dense_operands(const CaseLine& line, const TensorMap& tensors);

// The deviations of g and u, which reach past any clamp.
float gate_deviation(const Activation& activation);
float up_deviation(const Activation& activation);

// With data=wide, activations of this channel are 2^depth times smaller, and the weights that meet them as
// much larger, so that a scale shared too widely loses what matters.
int wide_depth(const Scheme& scheme, int64_t channel);

// x [tokens, hidden]. `draws` says, for each token, which of its many possible rows it gets; empty: the
// first.
Tensor dense_tokens(const CaseLine& line, std::span<const int64_t> draws = {});
float dense_x_scale(const CaseLine& line);
// The static scale under which `peak` is the largest value.
float static_scale_for(const Quantization& activations, float peak);

// z of an `activation`.
Tensor activation_input(const CaseLine& line);

// Moves by an ulp the values whose code or scale would change under a relative error of 2^-21, so that
// dividing by a scale and multiplying by its reciprocal agree. Under a dynamic per-tensor scale, `row` is all
// of x.
void move_off_ties(std::span<float> row, const Scheme& scheme, std::optional<float> static_scale);

}  // namespace moecheck
