#include "reports/gate/finding.h"

#include <algorithm>

#include "reports/summary.h"

namespace moecheck {

GateOutcome GateReport::outcome() const {
  GateFinding::Kind worst = GateFinding::Kind::Change;
  for (const GateFinding& finding : findings) worst = std::min(worst, finding.kind);
  if (worst < GateFinding::Kind::Obstacle) return GateOutcome::Failed;
  return worst < GateFinding::Kind::Change ? GateOutcome::Undecided : GateOutcome::Passed;
}

GateFinding finding_on(const Result& result, GateFinding::Kind kind, std::string what,
                       GateFinding::Quotes quotes) {
  return {kind, subject_of(result) + "  " + result.case_line, std::move(what), std::move(quotes)};
}

}  // namespace moecheck
