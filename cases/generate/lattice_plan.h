// Lattices: data on which no legal kernel rounds. docs/cases.md describes the families.
#pragma once

#include "cases/generate/recipe.h"

namespace moecheck {

// Where x may be twice its unit.
enum class Doubling : uint8_t { PerGroup, PerToken, Never };

// The few values that a lattice is drawn from, chosen to suit the layer's options and formats.
struct LatticePlan {
  float x_unit = 1;
  Doubling doubling = Doubling::PerGroup;
  // The sizes of g and u, before biases, where x is its unit. Each row draws one. All are powers of two.
  float gate = 0;
  std::vector<float> ups;
  std::vector<float> gate_biases{0};
  std::vector<float> up_biases{0};
  bool negative_gate_closes = true;  // f(g) is 0 for negative g

  float down = 0;       // the size of W2's weights
  float down_bias = 0;  // and of b2
  double terms = 0;     // non-zero products in an output of one expert, on average
  float x_scale = 0;
  float act_scale = 0;

  std::string obstacle;  // why there is no plan; empty if there is one
};

LatticePlan plan_lattice(const CaseLine& line);

std::shared_ptr<const LayerRecipe> lattice_layer(const CaseLine& line);
// "a" and "b" of a `gemm` whose sums are small integers, into tensors of the right types.
void write_lattice_operands(const CaseLine& line, const TensorMap& tensors);

}  // namespace moecheck
