#include "harness/properties/soak.h"

#include <algorithm>

namespace moecheck {
namespace {

// They miss a fault that strikes one call in ten once in 800 times.
constexpr int64_t kSoakCalls = 64;
constexpr int64_t kCallsToTime = 2;
constexpr double kSoakSeconds = 4;

}  // namespace

Repeats soak(Backend& backend, const Case& test, const std::string& tactic, const Tensor& expected_out) {
  Repeats first = backend.repeat(test, tactic, expected_out, kCallsToTime);
  if (!first.ok()) return first;
  const double affordable = kSoakSeconds * kCallsToTime / std::max(first.seconds, 1e-6);
  const int64_t calls = static_cast<int64_t>(std::min<double>(affordable, kSoakCalls)) - kCallsToTime;
  if (calls <= 0) return first;
  Repeats all = backend.repeat(test, tactic, expected_out, calls);
  if (!all.ok()) return all;
  std::vector<double>& distances = all.drift.distances;
  if (first.drift.largest() > all.drift.largest()) all.drift.farthest = first.drift.farthest;
  distances.insert(distances.end(), first.drift.distances.begin(), first.drift.distances.end());
  return all;
}

}  // namespace moecheck
