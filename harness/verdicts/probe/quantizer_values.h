// Carries sets of values through a quantizer.
#pragma once

#include <vector>

#include "harness/verdicts/probe/legal_values.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/input_quantizer.h"

namespace moecheck {

// Variants that have the same rule for their scales. A kernel keeps to one rule, while the variants of a rule
// differ only at ties and in very small groups, so each value may be any variant's.
using QuantizerRule = std::vector<GroupQuantizer>;

// The legal ones if the quantizer is `open`, and else its own. One that is not active has a single, empty
// rule.
std::vector<QuantizerRule> quantizer_rules(const InputQuantizer& quantizer, bool open);

// What the largest magnitude among these values and those behind `so_far` can be.
LegalValues largest_of(std::span<const LegalValues> values, const LegalValues& so_far = LegalValues(0));

// Replaces a row by what it may dequantize to. `tensor_amax` is read under a dynamic per-tensor scale.
void quantize_values(const QuantizerRule& rule, const LegalValues& tensor_amax, std::span<LegalValues> row);

}  // namespace moecheck
