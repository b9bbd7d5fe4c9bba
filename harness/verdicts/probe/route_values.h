// Runs the steps of a plan on sets of values, for one route.
#pragma once

#include "harness/verdicts/probe/quantizer_values.h"
#include "harness/verdicts/probe/sparse_product.h"
#include "reference/layer/layer_plan.h"

namespace moecheck {

// A factor on the result of one stage, by which a fault can be tried against the outputs.
struct TrialGain {
  Stage stage;
  ValueRange factor;
};

struct SparseExpert {
  SparseProduct first;
  SparseProduct second;
};

// What all routes of a call share. The arrays go by Half.
struct RouteSetting {
  Activation activation;
  Grid dtype;
  std::optional<TrialGain> gain;
  std::array<const QuantizerRule*, 2> rules{};
  std::array<LegalValues, 2> tensor_amax{LegalValues(0), LegalValues(0)};
};

// Whether route_values() can run the step.
bool has_few_values(const RouteStep& step);
std::vector<LegalValues> route_values(const RouteSetting& setting, std::span<const RouteStep> steps,
                                      const SparseExpert& expert, const LegalValues& router_weight,
                                      std::span<const float> x);

}  // namespace moecheck
