#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "reference/layer/profile.h"
#include "reference/layer/routes.h"

namespace moecheck {

// Sees, and may change, one expert's rows of the stage "gemm1", "act", "gemm2" or "weighted". It is called
// from several threads. There is no "gemm2" when the profile's epilogue takes the router weight, and
// no "weighted" when its final sum does.
using StageTap =
    std::function<void(std::string_view stage, const ExpertRoutes& routes, std::span<float> rows)>;

struct LayerOptions {
  std::optional<Routing> routing;              // in place of the problem's own, such as a backend's choice
  std::optional<std::vector<int64_t>> tokens;  // compute only these rows, ascending; results have that many
  std::set<std::string> stages;                // intermediates to return (docs/ops.md)
  StageTap tap;
};

// "out" and the stages asked for. "out" is F32 if the profile does not round it.
TensorMap run_layer(const Problem& problem, const Profile& profile, const LayerOptions& options = {});

}  // namespace moecheck
