#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

namespace moecheck {

// `values` must not be empty.
inline double median_of(std::vector<double> values) {
  const auto upper = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, upper);
  return values.size() % 2 == 1 ? *upper : (*std::max_element(values.begin(), upper) + *upper) / 2;
}

}  // namespace moecheck
