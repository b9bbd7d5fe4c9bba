#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "reference/layer/combine.h"
#include "reference/layer/layer_plan.h"

namespace moecheck {

// Sees, and may change, one expert's rows of the stage "gemm1", "act", "gemm2" or "weighted". It is called
// from several threads. There is no "gemm2" when the profile's epilogue takes the router weight, and
// no "weighted" when its final sum does.
using StageTap =
    std::function<void(std::string_view stage, const ExpertRoutes& routes, std::span<float> rows)>;

// Where a model of a kernel departs from the reference. Any may be empty, and all are called from several
// threads.
struct LayerHooks {
  int64_t chunk_tokens = 0;  // that are taken at a time; 0: as memory suggests
  std::function<void(std::span<const int64_t> tokens, std::vector<ExpertRoutes>&)> dispatch;
  std::function<void(const ExpertRoutes&, Expert&)> load;
  // These three replace their steps. A product is a·bᵀ + bias, before any router weight or rounding.
  std::function<Matrix(Half, const Tensor& rows, const InputQuantizer&)> quantize;
  std::function<std::vector<float>(Half, const Matrix& a, const Matrix& b, std::span<const float> bias)>
      multiply;
  std::function<std::vector<float>(const ExpertRoutes&, std::span<float> z)> activate;
  // One token's terms, the shared expert's last. `row` is its place in the chunk.
  std::function<void(int64_t token, int64_t row, std::span<Term> slots)> before_sum;
};

struct LayerOptions {
  std::optional<Routing> routing;              // in place of the problem's own, such as a backend's choice
  std::optional<std::vector<int64_t>> tokens;  // compute only these rows, ascending; results have that many
  std::set<std::string> stages;                // intermediates to return (docs/ops.md)
  StageTap tap;
  LayerHooks hooks;
  std::optional<Matrix> quantized_x;  // every token's codes, in place of those that the sender would make
};

// "out" and the stages asked for. "out" is F32 if the profile does not round it.
TensorMap run_layer(const Problem& problem, const Profile& profile, const LayerOptions& options = {});

}  // namespace moecheck
