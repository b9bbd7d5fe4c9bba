#include "harness/verdicts/lattice/token.h"

#include <algorithm>
#include <cmath>

namespace moecheck {
namespace {

struct TokenProof {
  // A sum that fits the dtype is the same whether it is rounded or not.
  void operator()(const step::Round& /*step*/) {
    for (Tally& sum : sums) {
      if (!sum.fits(accumulator)) sum = kUnknownSum;
    }
  }

  // The terms stay apart, so this holds too for a kernel that scales each of them.
  void operator()(const step::Scale& step) {
    for (Tally& sum : sums) sum = sum.times(snap(*accumulator.range, step.factor, 0));
  }

  void operator()(const step::Project& step) {
    sums = tally_products(totals(sums, accumulator), step.matrix, *accumulator.range, accumulator);
    width = step.matrix.rows;
    for (size_t i = 0; i < sums.size() && !step.bias.empty(); ++i) {
      const float bias = step.bias[i % width];
      if (std::isfinite(bias)) sums[i].add(bias, 0);
      if (!std::isfinite(bias) || !sums[i].fits(accumulator)) sums[i] = kUnknownSum;
    }
  }

  // Kernels differ in the last bits of a reciprocal square root.
  void operator()(const step::Normalize& /*step*/) { std::ranges::fill(sums, kUnknownSum); }

  void operator()(const step::ScaleColumns& step) {
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] = sums[i].times(snap(*accumulator.range, step.factors[i % width], 0));
  }

  // The rounding to the dtype takes away the noise of the scales.
  void operator()(const step::Transmit& step) {
    std::vector<Certain> values = totals(sums, accumulator);
    QuantizationStep(step.quantizer.quantization, {step.quantizer.variant}, {}).apply(values, width);
    for (size_t i = 0; i < sums.size(); ++i) {
      if (!values[i].known()) sums[i] = kUnknownSum;
    }
  }

  std::vector<Tally> sums;
  int64_t width;
  Accumulator accumulator;
};

}  // namespace

std::vector<Tally> prove_token_steps(std::span<const TokenStep> steps, std::vector<Tally> sums, int64_t width,
                                     const Accumulator& accumulator) {
  TokenProof proof{std::move(sums), width, accumulator};
  for (const TokenStep& next : steps) std::visit(proof, next);
  return std::move(proof.sums);
}

}  // namespace moecheck
