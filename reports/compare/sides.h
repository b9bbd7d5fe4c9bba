// The two sides of a comparison, chosen from the results of many runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/standing.h"

namespace moecheck {

struct KernelName {
  std::string backend;
  std::optional<std::string> tactic;  // absent: all of them

  bool operator==(const KernelName&) const = default;
};

struct KernelChoice {
  std::vector<KernelName> kernels;  // empty: all
  bool inverted = false;            // all but those

  bool takes(const Result& result) const;
  bool operator==(const KernelChoice&) const = default;
};

// Every backend that `choice` does not name.
KernelChoice other_backends(KernelChoice choice);

struct SideToCompare {
  std::string name;
  KernelChoice choice;
  std::vector<Sighting> results;  // those that `choice` takes
};

SideToCompare side_of(std::string name, const KernelChoice& choice, const std::vector<Sighting>& results);

}  // namespace moecheck
