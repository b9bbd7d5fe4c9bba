#include "reference/ops/request.h"

#include "reference/core/error.h"
#include "reference/layer/layer.h"
#include "reference/layer/named_profiles.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// The router checks its own keys.
void check_keys(const Params& params) {
  Params plain;
  for (const auto& [key, value] : params.entries()) {
    if (!key.starts_with("routing.")) plain.set(key, value);
  }
  plain.allow_only(
      {"op",      "stages",    "scheme",        "dtype",        "fnuz",     "group_size", "experts",
       "top_k",   "hidden",    "intermediate",  "activation",   "gated",    "alpha",      "beta",
       "limit",   "weight_on", "shared_scheme", "shared_fused", "unsummed", "tp_size",    "tp_rank",
       "ep_size", "ep_rank",   "capacity",      "layout"},
      "parameter");
}

// What the tensors say, for the parameters that were left out.
Params completed_params(const Problem& problem) {
  if (op_of(problem) == Op::MoeLayer) return to_params(layer_spec(problem));
  Params params;
  if (op_of(problem) == Op::Layout && problem.experts) {
    const TensorMap first = problem.experts->expert(0);
    params = {
        {"hidden", require_tensor(first, "w2").dim(0)},
        {"intermediate", require_tensor(first, "w13").dim(0) / (problem.params.flag("gated", true) ? 2 : 1)}};
  }
  params.merge(problem.params);
  return params;
}

}  // namespace

TensorMap run_request(Params params, const TensorMap& tensors, const Params& profile) {
  check_keys(params);
  const std::vector<std::string> stages = params.list("stages");
  Problem problem = make_problem(std::move(params), tensors);
  problem.params = completed_params(problem);
  const Profile arithmetic = declared_profile(profile, problem);
  if (stages.empty()) return run_op(problem, arithmetic);

  std::vector<std::string> offered;
  const TensorTypes types = stage_types(problem);
  for (const auto& [name, type] : types) offered.push_back(name);
  for (const std::string& stage : stages) {
    if (!types.contains(stage)) refuse_unknown("stage of this case", stage, offered);
  }
  return run_layer(problem, arithmetic, {.stages = {stages.begin(), stages.end()}});
}

}  // namespace moecheck
