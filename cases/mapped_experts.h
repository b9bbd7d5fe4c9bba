#pragma once

#include <functional>
#include <string_view>

#include "cases/case.h"

namespace moecheck {

// Marks the weights of `test` as changed in that way.
void extend_weights_id(Case& test, std::string_view change);

// Gives `test` other experts, of the same types as its own.
void replace_experts(Case& test, std::string_view change, int64_t count,
                     std::function<TensorMap(int64_t local)> expert);

}  // namespace moecheck
