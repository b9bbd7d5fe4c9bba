// Names the wrong stage of a backend that may show only `out`, by running probes on it.
#pragma once

#include <map>

#include "cases/generate/case_line.h"
#include "harness/check/examiner.h"

namespace moecheck {

class StageFinder {
 public:
  // Finds the stage to blame for a failure of `line`. What the probes showed is kept, so further failures in
  // a scheme cost few calls.
  Culprit find(Examiner& examiner, Backend& backend, const CaseLine& line, const Result& failed);

 private:
  Culprit probe(Examiner& examiner, Backend& backend, const std::string& tactic,
                const std::vector<CaseLine>& probes);

  std::map<std::string, Culprit> known_;  // by backend, tactic and the probes' lines
};

// What the op or an exposed stage tells without further calls.
Culprit exposed_culprit(const Result& failed);

}  // namespace moecheck
