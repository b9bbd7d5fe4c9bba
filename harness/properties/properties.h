// The checks that call a backend again on a changed case, whose result follows from the first call's.
// docs/failures.md lists them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cases/suite.h"
#include "harness/backend/backend.h"
#include "harness/verdicts/judgement.h"
#include "reports/result.h"

namespace moecheck {

// A case with more weights gets none of the properties that need other ones.
inline constexpr double kMostWeightBytesResent = 64e6;

// Judges a call's outputs by the verdict of its case. Of a layer, it compares only `tokens`, which ascend.
using RowJudge =
    std::function<Judgement(const Case& test, const TensorMap& outputs, const std::vector<int64_t>& tokens)>;

// A call that has been judged and not found wrong.
struct FirstCall {
  Backend& backend;
  const Case& test;
  const std::string& tactic;
  const Claims& claims;
  const std::vector<std::string>& stages;  // that judging needs
  const TensorMap& outputs;
  RowJudge judge;
  bool is_rehearsal = false;  // only the calls matter, and not what they give
};

// A property that does not hold, and the call that showed it.
struct Breach {
  Failure failure;
  Case test;
  TensorMap outputs;
  std::optional<Mismatch> mismatch;
};

struct PropertyReport {
  std::vector<std::string> checks;  // those that ran, with any memory check that only they brought
  std::vector<MissedCheck> missed;
  std::optional<Breach> breach;  // the first, which ends them
};

// Which of them run depends on the case's sizes and options, and on what the backend claims and takes.
PropertyReport check_properties(const FirstCall& first, Properties wanted);

}  // namespace moecheck
