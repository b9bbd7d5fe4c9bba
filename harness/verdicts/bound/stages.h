#pragma once

#include "harness/verdicts/bound/layer.h"

namespace moecheck {

// Where a failure of `out` began: the first stage that the backend exposes and that has a value outside its
// own bound, in these tokens. Only single values are tested, so a small gain is not traced. Open quantizers
// are those that explain the most of `wrong_token`.
std::optional<Mismatch> first_stage_out_of_bounds(const BoundedLayer& layer, std::span<const int64_t> tokens,
                                                  int64_t wrong_token);

}  // namespace moecheck
