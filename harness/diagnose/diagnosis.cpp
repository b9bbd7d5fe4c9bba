#include "harness/diagnose/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/verdicts/compare.h"
#include "reports/text.h"

namespace moecheck {

Diagnosis diagnose(const Case& /*test*/, const Examination& examination) {
  if (!examination.judgement.mismatch) return {};
  const Mismatch& mismatch = *examination.judgement.mismatch;
  const bool all_zero =
      std::ranges::all_of(mismatch.actual.values<float>(), [](float value) { return value == 0; });
  return {.stage = mismatch.stage,
          .extent = fmt::format("{} of {}", with_commas(count_wrong(mismatch)),
                                counted(mismatch.wrong.size(), "output")),
          .pattern = all_zero ? "every output is zero" : ""};
}

}  // namespace moecheck
