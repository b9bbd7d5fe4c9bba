// From the probes that a backend fails to the stage that is wrong.
#pragma once

#include <map>

#include "cases/generate/case_line.h"
#include "harness/check/examiner.h"

namespace moecheck {

struct FailedProbe {
  Case test;
  Examination examination;
};
using FailedProbes = std::map<Data, FailedProbe>;

// Unknown if there are none.
Culprit culprit_from(const FailedProbes& failed);

}  // namespace moecheck
