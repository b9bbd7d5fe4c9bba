#include "harness/verdicts/lattice/token.h"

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
