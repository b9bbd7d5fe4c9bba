// The keys by which a known-failures file of release 0.1.0 describes a failure in words.
#pragma once

#include <span>

#include "reports/gate/known_failure.h"

namespace moecheck {

struct DescribedInWords {
  std::string message;
  std::string pattern;
  std::string extent;
  std::string known_fault;

  bool say_anything() const {
    return (message + pattern + extent + known_fault).find_first_not_of("* ") != std::string::npos;
  }
};

// Adds to `entry` the limits that the words stand for. `faults` are all the injected faults.
void add_limits_from_0_1(KnownFailure& entry, const DescribedInWords& words,
                         std::span<const KnownFault> faults);

}  // namespace moecheck
