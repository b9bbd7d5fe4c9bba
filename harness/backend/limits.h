// Holding cases to the limits that a backend states.
#pragma once

#include "cases/generate/case_line.h"
#include "harness/backend/backend.h"

namespace moecheck {

Limits read_limits(const Params& description);
// Why the layer is past them; nothing if it is not.
std::optional<std::string> limit_objection(const Limits& limits, const Problem& layer);
// With the sizes that are past them brought down to them, so that a suite tries the backend at its limits.
CaseLine within_limits(CaseLine line, const Limits& limits);

SizeMultiples multiples_of(const BackendDescription& backend);

}  // namespace moecheck
