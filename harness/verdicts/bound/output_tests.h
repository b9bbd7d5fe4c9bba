// The tests that hold a kernel's output against an Envelope. docs/verdicts.md derives their limits.
#pragma once

#include <optional>

#include "harness/verdicts/bound/sum.h"

namespace moecheck {

struct BoundResult {
  std::optional<cause::FailedTest> failure;  // the first test to fail
  std::optional<double> times_bound;         // by how much
  std::vector<uint8_t> wrong;                // for each element
  double strain = 0;                         // the largest share of its limit that any test used
  double distance = 0;  // ranks choices: the sum of the errors' roots, which a few large ones do not sway
  std::vector<double> row_distances;   // the mean of those roots; infinite if nothing in the row is compared
  std::vector<double> code_distances;  // likewise, if quantizing each route were the only error
  std::vector<int64_t> right_rows;     // without a wrong element
  bool rejects_zeros = false;          // an output of zeros would have failed
  int64_t bounded = 0;                 // elements that were compared
  double bound_squares = 0;
  double reference_squares = 0;
};

// `actual` has the envelope's rows, and `tokens` names the token of each.
BoundResult test_against(const BoundedLayer& layer, const Envelope& envelope, std::span<const float> actual,
                         std::span<const int64_t> tokens);

}  // namespace moecheck
