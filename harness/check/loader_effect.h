#pragma once

#include "cases/case.h"
#include "reference/layer/profile.h"
#include "reports/result.h"

namespace moecheck {

// Nothing unless the profile has the weights quantized anew, their scales rounded, or the activations not
// quantized, and the case's data can show what that does. `outputs` are the backend's, for their routing.
std::optional<LoaderEffect> measure_loader(const Case& test, const TensorMap& outputs,
                                           const Profile& profile);

}  // namespace moecheck
