// Shrinks a run's first failures on the backend that showed them, within a budget.
#pragma once

#include <optional>
#include <vector>

#include "cases/generate/case_line.h"
#include "harness/check/examiner.h"

namespace moecheck {

struct ShrunkCase {
  Case test;
  TensorMap outputs;
};

class Shrinker {
 public:
  // `seconds` is for one failure; 0 shrinks none. `hang_seconds` is what a call that hangs costs.
  Shrinker(double seconds, double hang_seconds) : seconds_(seconds), hang_seconds_(hang_seconds) {}

  // Returns nothing if no smaller case was found to fail in the same way, or this failure's turn has passed.
  std::optional<ShrunkCase> shrink(Examiner& examiner, Backend& backend, const CaseLine& line,
                                   const Examination& failure);

 private:
  bool takes(const Result& result);

  double seconds_;
  double hang_seconds_;
  double seconds_spent_ = 0;
  std::vector<Result> taken_;
};

}  // namespace moecheck
