#include "harness/bench/work.h"

#include "cases/rank_split.h"
#include "cases/tokens.h"
#include "harness/bench/rank_work.h"
#include "harness/judge/judge.h"
#include "reference/exchange/kernel_form.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// A mixed kernel runs at the rate of its activations' type.
std::vector<std::string> number_types(const Scheme& scheme) {
  const Format& element = *scheme.activations.element;
  const std::string dtype(scheme.dtype->name);
  if (&element == &kInt8) return {"int8", dtype};
  if (element.bits == 4) return {"fp4", "fp8", dtype};
  if (element.bits == 8) return {"fp8", dtype};
  return {dtype};
}

void add_experts(Work& work, const Problem& problem, const TensorMap& outputs) {
  const LayerSpec& spec = layer_spec(problem);
  const std::vector<int64_t> tokens = count_up(token_count(problem));
  for (const ExpertRoutes& routes : plan_routes(spec, problem, routing_behind(problem, outputs), tokens)) {
    const double products =
        routes.shared() ? load_expert(spec, problem, routes.local).products() : spec.route_products();
    work.flops += 2 * static_cast<double>(routes.size()) * products;
    if (!routes.shared()) work.bytes += byte_size(problem.experts->types());
  }
}

}  // namespace

Work count_work(const Problem& problem, const TensorMap& outputs) {
  if (rank_count(problem) > 0) return count_work_of_ranks(problem, outputs);
  Work work{.bytes = bytes_of_call(problem) + byte_size(types_of(problem.weights)),
            .number_types = number_types(scheme_of(problem).value_or(Scheme()))};
  work.flops = 2 * static_cast<double>(token_count(problem)) * dense_products_per_token(problem);
  if (op_of(problem) == Op::MoeLayer) {
    add_experts(work, problem, outputs);
  } else {
    work.bytes += expert_bytes(problem);
  }
  return work;
}

}  // namespace moecheck
