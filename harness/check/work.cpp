#include "harness/check/work.h"

#include <numeric>

#include "harness/check/judge.h"
#include "harness/ranks/rank_work.h"
#include "harness/ranks/split.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

double product(int64_t a, int64_t b, int64_t c) {
  return static_cast<double>(a) * static_cast<double>(b) * static_cast<double>(c);
}

// A mixed kernel runs at the rate of its activations' type.
std::vector<std::string> number_types(const Params& params) {
  if (!params.has("scheme")) return {"bf16"};
  const Scheme scheme = scheme_from_params(params);
  const Format& element = *scheme.activations.element;
  const std::string dtype(scheme.dtype->name);
  if (&element == &kInt8) return {"int8", dtype};
  if (element.bits == 4) return {"fp4", "fp8", dtype};
  if (element.bits == 8) return {"fp8", dtype};
  return {dtype};
}

void add_experts(Work& work, const Problem& problem, const TensorMap& outputs) {
  const LayerSpec spec = layer_spec(problem);
  std::vector<int64_t> tokens(problem.find("x").dim(0));
  std::iota(tokens.begin(), tokens.end(), 0);
  for (const ExpertRoutes& routes : plan_routes(spec, problem, routing_behind(problem, outputs), tokens)) {
    const int64_t width = routes.shared() ? problem.find("shared_w13").dim(0) : spec.gemm1_width();
    work.flops += 2 * product(routes.size(), spec.hidden, width + width / (spec.activation.gated ? 2 : 1));
    if (!routes.shared()) work.bytes += byte_size(problem.experts->types());
  }
}

}  // namespace

Work count_work(const Problem& problem, const TensorMap& outputs) {
  if (rank_count(problem) > 0) return count_work_of_ranks(problem, outputs);
  Work work{.bytes = byte_size(types_of(problem.inputs)) + byte_size(types_of(problem.weights)) +
                     byte_size(output_types(problem)),
            .number_types = number_types(problem.params)};
  if (const Tensor router = problem.find("router_weight"))
    work.flops += 2 * product(problem.find("x").dim(0), router.dim(0), router.dim(1));
  if (op_of(problem) == Op::MoeLayer) {
    add_experts(work, problem, outputs);
  } else if (op_of(problem) == Op::Gemm) {
    const auto [a, b] = gemm_operands(problem);
    work.flops = 2 * product(a.rows, b.rows, a.cols);
  } else {
    work.bytes += expert_bytes(problem);
  }
  return work;
}

}  // namespace moecheck
