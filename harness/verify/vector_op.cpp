#include "harness/verify/vector_op.h"

#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// A file's parameters mix the case with the profile. One that names no unit summed in an order of its own,
// for which exact sums stand in.
Profile profile_of(const Params& params) {
  Params fields{{"unit", "exact"}, {"epilogue", ""}, {"act_math", "correct"}};
  for (const auto& [key, value] : params.entries()) {
    for (const char* field :
         {"round", "combine", "unit", "interval", "scaling", "epilogue", "x_quant", "act_quant"}) {
      if (key == field) fields.set(key, value);
    }
  }
  return profile_from_params(fields);
}

TensorMap run_moe_layer(const Params& params, const TensorMap& inputs) {
  const Profile profile = profile_of(params);
  const Problem problem = read_problem(params, inputs);
  TensorMap results = run_layer(problem, profile, {.stages = {"gemm1", "act", "weighted"}});
  // Files store a stage in the layer's dtype.
  for (const char* stage : {"gemm1", "act", "weighted"}) {
    Tensor& values = results.at(stage);
    values = encode_all(*layer_spec(problem).scheme.dtype, values.shape(), values.values<float>());
  }
  return results;
}

// The router's keys have no prefix.
TensorMap run_router(Params params, const TensorMap& inputs) {
  params.erase("ordered");  // says how to compare, not what to compute
  const Router router = router_from_params(params);
  const Problem problem = make_problem({}, inputs);
  const Routing routing = route(router, router_logits(router, problem), problem);
  return {{"topk_ids", routing.ids}, {"topk_weights", routing.weights}};
}

}  // namespace

std::vector<VectorOp> vector_ops() {
  std::vector<VectorOp> ops{{"moe_layer", run_moe_layer}, {"route", run_router}};
  for (const char* name : {"quantize", "gemm", "activation", "layout"}) {
    ops.push_back({name, [name](Params params, const TensorMap& inputs) {
                     params.set("op", name);
                     return run_op(read_problem(params, inputs), profile_of(params));
                   }});
  }
  return ops;
}

}  // namespace moecheck
