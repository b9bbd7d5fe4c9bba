// The sum over routes, and what it adds to their errors.
#pragma once

#include "harness/verdicts/bound/token.h"

namespace moecheck {

class EnvelopeSum {
 public:
  EnvelopeSum(const BoundedLayer& layer, std::span<const int64_t> tokens, int draw_count);

  // The order of calls decides the last bits.
  void add(const ExpertRoutes& routes, const UncertainRows& results);
  Envelope finish() &&;

 private:
  enum class Sum : uint8_t { Whole, OfRoutes, AfterSteps };

  void add_to_sums(const ExpertRoutes& routes, const UncertainRows& results);
  void add_zero_experts();
  void finish_rows(Sum sum);
  void finish_row(int64_t row, Sum kind);
  int64_t rank_roundings(int64_t terms, bool adds_in_dtype) const;
  int64_t inner_roundings(Sum sum, int64_t terms) const;

  const BoundedLayer& layer_;
  std::span<const int64_t> tokens_;
  Envelope envelope_;
  std::vector<std::pair<ExpertRoutes, UncertainRows>> added_last_;  // after the plan's steps
};

}  // namespace moecheck
