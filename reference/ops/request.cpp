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
  std::vector<std::string> known = layer_parameter_names();
  std::erase_if(
      known, [](const std::string& key) { return key == "ranks" || key == "placement" || key == "spread"; });
  known.insert(known.end(), {"op", "stages", "layout"});
  plain.allow_only(known, "parameter");
}

}  // namespace

Problem read_request(const Params& params, const TensorMap& tensors) {
  check_keys(params);
  return read_problem(params, tensors);
}

TensorMap run_request(const Params& params, const TensorMap& tensors, const Params& profile) {
  const std::vector<std::string> stages = params.list("stages");
  const Problem problem = read_request(params, tensors);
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
