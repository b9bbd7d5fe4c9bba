#include "confirm/finding.h"

#include <vector>

#include "reference/core/parallel.h"

namespace moecheck::confirm {

Tally sum_over(int64_t count, const std::function<Tally(int64_t)>& part) {
  std::vector<Tally> parts(count);
  parallel_for(count, [&](int64_t i) { parts[i] = part(i); });
  Tally total;
  for (const Tally& tally : parts) {
    if (total.differing == 0) total.first_difference = tally.first_difference;
    total.tried += tally.tried;
    total.differing += tally.differing;
  }
  return total;
}

}  // namespace moecheck::confirm
