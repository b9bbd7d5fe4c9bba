#include "reports/compare/sides.h"

#include <algorithm>

namespace moecheck {

bool KernelChoice::takes(const Result& result) const {
  const auto names_it = [&](const KernelName& name) {
    return name.backend == result.backend && (!name.tactic || *name.tactic == result.tactic);
  };
  return kernels.empty() || std::ranges::any_of(kernels, names_it) != inverted;
}

KernelChoice other_backends(KernelChoice choice) {
  for (KernelName& name : choice.kernels) name.tactic.reset();
  choice.inverted = true;
  return choice;
}

SideToCompare side_of(std::string name, const KernelChoice& choice, const std::vector<Sighting>& results) {
  SideToCompare side{std::move(name), choice};
  std::ranges::copy_if(results, std::back_inserter(side.results),
                       [&](const Sighting& sighting) { return choice.takes(*sighting.result); });
  return side;
}

}  // namespace moecheck
