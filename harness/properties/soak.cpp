#include "harness/properties/soak.h"

#include <algorithm>

#include "cases/tokens.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// They miss a fault that strikes one call in ten once in 800 times.
constexpr int64_t kSoakCalls = 64;
constexpr int64_t kCallsToTime = 2;
constexpr int64_t kGrowth = 31;
constexpr double kSoakSeconds = 4;
// Races need a full device, and a real one may strike less than one call in a hundred. So an accelerator gets
// a second for so many products of the case, up to these limits.
constexpr double kProductsPerSecond = 1e10;
constexpr double kLongestSoakSeconds = 8;
constexpr int64_t kMostSoakCalls = 4096;
// As row_distance(): an error of 1.6%. Another order of summation moves no row so far.
constexpr double kDistanceOfAFault = 0x1p-12;

int64_t calls_for(const Backend& backend, const Problem& problem, double seconds_per_call) {
  const auto calls_in = [&](double seconds, int64_t most) {
    return static_cast<int64_t>(
        std::min(seconds / std::max(seconds_per_call, 1e-6), static_cast<double>(most)));
  };
  const double products = static_cast<double>(token_count(problem)) * products_per_token(problem);
  const double longer =
      backend.description().device.host ? 0 : std::min(products / kProductsPerSecond, kLongestSoakSeconds);
  return std::max(calls_in(kSoakSeconds, kSoakCalls), calls_in(longer, kMostSoakCalls));
}

}  // namespace

// Where most calls repeat to the bit, any other is wrong. Otherwise bits vary legally, and only large moves
// count.
Recurrence count_wrong(const Drift& drift) {
  const int64_t calls = std::ssize(drift.distances);
  const int64_t same = std::ranges::count(drift.distances, 0.0);
  const double least = std::min(drift.largest(), kDistanceOfAFault);
  return {4 * same >= calls
              ? calls - same
              : std::ranges::count_if(drift.distances, [&](double distance) { return distance >= least; }),
          calls};
}

Repeats soak(Backend& backend, const Case& test, const std::string& tactic, const Tensor& expected_out) {
  Repeats all = backend.repeat(test, tactic, expected_out, kCallsToTime);
  // The first calls include what is set up only once, so the estimate improves as calls are made.
  while (all.ok()) {
    std::vector<double>& distances = all.drift.distances;
    const int64_t made = std::ssize(distances);
    const int64_t wanted =
        calls_for(backend, test.problem, all.seconds / static_cast<double>(std::max<int64_t>(made, 1)));
    if (made == 0 || wanted <= made) break;
    Repeats more = backend.repeat(test, tactic, expected_out, std::min(wanted - made, kGrowth * made));
    if (!more.ok() || more.drift.distances.empty()) return more;
    if (more.drift.largest() > all.drift.largest()) all.drift.farthest = more.drift.farthest;
    distances.insert(distances.end(), more.drift.distances.begin(), more.drift.distances.end());
    all.seconds += more.seconds;
  }
  return all;
}

}  // namespace moecheck
