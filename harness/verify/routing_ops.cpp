#include "harness/verify/vector_op.h"
#include "reference/ops/problem.h"
#include "reference/routing/router.h"

namespace moecheck {
namespace {

TensorMap run_route(const Params& params, const TensorMap& inputs) {
  Params routing_params = params;
  routing_params.erase("ordered");  // says how to compare, not what to compute
  const Router router = router_from_params(routing_params);
  const Problem problem = make_problem({}, inputs);
  const Routing routing = route(router, router_logits(router, problem), problem);
  return {{"topk_ids", routing.ids}, {"topk_weights", routing.weights}};
}

}  // namespace

std::vector<VectorOp> routing_vector_ops() { return {{"route", run_route}}; }

}  // namespace moecheck
