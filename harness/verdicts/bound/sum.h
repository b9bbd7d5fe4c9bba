// The sum over routes, and what it adds to their errors.
#pragma once

#include "harness/verdicts/bound/routes.h"

namespace moecheck {

// What one route adds to one row of `out`.
struct Contribution {
  int64_t expert = 0;
  std::vector<float> values;
  int64_t local = 0;         // as in ExpertRoutes
  std::vector<float> moves;  // as in UncertainRows
};

// All that legal kernels can write to some tokens' rows of `out`. With `unsummed`, each slot is a row.
struct Envelope {
  UncertainRows rows;
  std::vector<std::vector<Contribution>> contributions;  // to each row
};

class EnvelopeSum {
 public:
  EnvelopeSum(const BoundedLayer& layer, std::span<const int64_t> tokens, int draw_count);

  // The order of calls decides the last bits.
  void add(const ExpertRoutes& routes, const UncertainRows& results);
  Envelope finish() &&;

 private:
  void finish_row(int64_t row);

  const BoundedLayer& layer_;
  std::span<const int64_t> tokens_;
  Envelope envelope_;
};

}  // namespace moecheck
