#include "reference/ops/request.h"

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

}  // namespace

TensorMap run_request(Params params, const TensorMap& tensors, const Params& profile) {
  check_keys(params);
  const std::vector<std::string> stages = params.list("stages");
  Problem problem = make_problem(std::move(params), tensors);
  if (op_of(problem) == Op::MoeLayer) problem.params = to_params(layer_spec(problem));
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
