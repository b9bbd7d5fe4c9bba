#include "harness/verify/checkpoint_op.h"

#include "cases/checkpoints/checkpoint.h"
#include "cases/checkpoints/weight_files.h"
#include "cases/files/json.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

// Dequantized weights, and nothing rounded to the layer's dtype: what a model's own fp32 run computes.
TensorMap run_weight_only(Problem problem, const TensorMap& inputs) {
  problem.inputs = {
      {"x", as_format(require_tensor(inputs, "hidden_states"), *scheme_of(problem).value().dtype)}};
  if (problem.find("tid2eid")) problem.inputs["input_ids"] = require_tensor(inputs, "input_ids");
  // A weight on the input rounds x * w. Without a bias, one on the first GEMM gives the same unrounded.
  if (WeightOn& place = layer_spec(problem).weight_on; place == WeightOn::Input) place = WeightOn::Gemm1;
  const Profile profile{.name = "weight-only", .round = {}, .x_quant = "none", .act_quant = "none"};
  TensorMap results = run_layer(problem, profile, {.stages = {"topk_ids", "topk_weights"}});
  results["output_f32"] = results.at("out");
  return results;
}

}  // namespace

VectorOp checkpoint_vector_op(const std::filesystem::path& expected, const Metadata& metadata) {
  CheckpointOptions options{.tokens = 1, .weight_only = true};
  if (const auto layer = metadata.find("layer"); layer != metadata.end()) {
    const Json number{{"layer", parse_json(layer->second, "its metadata 'layer'")}};
    options.layer = params_from_json(number).integer("layer");
  }
  const Case loaded =
      load_checkpoint_case(expected.has_parent_path() ? expected.parent_path() : ".", options);
  return {kCheckpointOp, [problem = loaded.problem](const Params& /*params*/, const TensorMap& inputs) {
            return run_weight_only(problem, inputs);
          }};
}

}  // namespace moecheck
