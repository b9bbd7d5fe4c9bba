#include "harness/verdicts/bound/interval_rows.h"

namespace moecheck {
namespace {

MOECHECK_INTERVAL_LOOP
bool any_not_finite(std::span<const Interval> values) {
  int found = 0;  // no early exit, so that the loop vectorizes
  for (const Interval& value : values) found |= value.finite() ? 0 : 1;
  return found != 0;
}

MOECHECK_INTERVAL_LOOP
void round_each(Grid grid, Rounds rounds, std::span<Interval> values) {
  if (rounds == Rounds::Always) {
    for (Interval& value : values) value = grid.round(value, Rounds::Always);
  } else if (rounds == Rounds::Maybe) {
    for (Interval& value : values) value = grid.round(value, Rounds::Maybe);
  }
}

}  // namespace

bool all_finite(std::span<const Interval> values) { return !any_not_finite(values); }

void round_intervals(const Grid& grid, Rounds rounds, std::span<Interval> values) {
  round_each(grid, rounds, values);
}

void scale_intervals(const Interval& factor, std::span<Interval> values) {
  for (Interval& value : values) value = (value * factor).with_fp32_error();
}

}  // namespace moecheck
