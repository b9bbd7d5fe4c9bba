#include "reference/ops/request.h"

#include "reference/exchange/received_call.h"
#include "reference/layer/layer.h"
#include "reference/layer/layer_tensors.h"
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
  std::erase_if(known, [](const std::string& key) {
    return key == "ranks" || key == "placement" || key == "spread" || key == "rank_scales";
  });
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
  check_keys(params);
  const ReceivedCall call = receive_call(params, tensors);
  const Problem& problem = call.problem;
  const Profile arithmetic = declared_profile(profile, problem);
  if (op_of(problem) == Op::MoeLayer) check_layer_tensors(problem);

  std::vector<std::string> offered;
  const TensorTypes types = stage_types(problem);
  for (const auto& [name, type] : types) offered.push_back(name);
  for (const std::string& stage : stages) {
    if (!types.contains(stage)) refuse_unknown("stage of this case", stage, offered);
  }
  if (op_of(problem) != Op::MoeLayer) return call.reply(run_op(problem, arithmetic));
  return call.reply(run_layer(problem, arithmetic,
                              {.stages = {stages.begin(), stages.end()}, .quantized_x = call.quantized_x}));
}

}  // namespace moecheck
