#include "harness/verify/checkpoint_op.h"

#include "cases/checkpoints/checkpoint.h"
#include "cases/files/json.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

// Dequantized weights, and nothing rounded to 16 bits: what a model's own fp32 run computes.
TensorMap run_weight_only(Problem problem) {
  LayerSpec& spec = layer_spec(problem);
  spec.scheme.dtype = &kF32;
  if (spec.shared_scheme) spec.shared_scheme->dtype = &kF32;
  const Profile profile{.name = "weight-only", .round = {}, .x_quant = "none", .act_quant = "none"};
  TensorMap results = run_layer(problem, profile, {.stages = {"topk_ids", "topk_weights"}});
  results["output_f32"] = results.at("out");
  return results;
}

}  // namespace

VectorOp checkpoint_vector_op(const std::filesystem::path& expected, const Metadata& metadata) {
  CheckpointOptions options{.weight_only = true, .inputs = read_safetensors(expected).tensors};
  if (const auto layer = metadata.find("layer"); layer != metadata.end()) {
    const Json number{{"layer", parse_json(layer->second, "its metadata 'layer'")}};
    options.layer = params_from_json(number).integer("layer");
  }
  const Case loaded =
      load_checkpoint_case(expected.has_parent_path() ? expected.parent_path() : ".", options);
  return {kCheckpointOp, [problem = loaded.problem](const Params& /*params*/, const TensorMap& /*inputs*/) {
            return run_weight_only(problem);
          }};
}

}  // namespace moecheck
