// Carries intervals through a quantizer. Most come out no wider, and a few gain a whole step.
#pragma once

#include <span>

#include "harness/verdicts/interval.h"
#include "reference/quantize/input_quantizer.h"

namespace moecheck {

// Replaces rows of `cols` finite values by what they may dequantize to, under every scale that their group
// may get, and either way at a tie. `tensor_amax` is read if the quantizer needs one.
void quantize_intervals(const InputQuantizer& quantizer, const Interval& tensor_amax, int64_t cols,
                        std::span<Interval> values);

// Widens the intervals by a declared extra quantization, under each legal variant if it names none.
void quantize_intervals(const ExtraQuantization& extra, int64_t cols, std::span<Interval> values);

// Whether two variants give these values the same scales, to a few ulps, and saturate alike. If so,
// quantize_intervals() with one covers the other.
bool same_grid(const InputQuantizer& a, const InputQuantizer& b, const Interval& tensor_amax, int64_t cols,
               std::span<const Interval> values);

Interval largest_magnitude(std::span<const Interval> values);

}  // namespace moecheck
