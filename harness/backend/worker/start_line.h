#pragma once

#include <optional>
#include <span>

#include "harness/backend/protocol/files.h"

namespace moecheck {

// Where the workers of all ranks wait for each other before a timed call. The harness's requests reach them
// further apart than a kernel may last, and a rank that starts early would count its wait for the others.
// The file holds each rank's count of arrivals. Without ranks there is none, and no wait.
class StartLine {
 public:
  StartLine();
  void wait() const;

 private:
  std::optional<Mapping> mapping_;
  std::span<int64_t> counts_;
  size_t rank_ = 0;
};

}  // namespace moecheck
