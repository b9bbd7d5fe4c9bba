// Which ranks a failed collective call is laid to. The others usually fail too, for want of them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/backend/backend.h"

namespace moecheck {

struct RankEnding {
  Completion completion;
  bool stranded = false;  // given up because another rank had failed
  bool stopped = false;   // its process was suspended
  int64_t tokens = -1;    // -1: the request brought none
};

struct FailureOrigin {
  Completion completion;                // of the call as a whole: the first culprit's
  std::map<int64_t, Failure> culprits;  // none if the ranks only declined
};

// Finds the rank at fault. At least one rank did not pass.
FailureOrigin find_origin(const std::vector<RankEnding>& ranks);

}  // namespace moecheck
