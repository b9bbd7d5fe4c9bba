// A greedy search for the smallest case line that still fails.
#pragma once

#include <functional>

#include "cases/generate/case_line.h"

namespace moecheck {

enum class Attempt : uint8_t { Fails, DoesNotFail, GiveUp };

// Every line that it tries is valid, keeps to `multiples`, and is no larger than `failing` in any size.
CaseLine shrink_line(const CaseLine& failing, const SizeMultiples& multiples,
                     const std::function<Attempt(const CaseLine&)>& attempt);

}  // namespace moecheck
