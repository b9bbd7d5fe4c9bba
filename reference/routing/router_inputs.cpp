#include "reference/routing/router_inputs.h"

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/gemm/gemm.h"
#include "reference/ops/problem.h"

namespace moecheck {
namespace {

std::vector<float> per_expert_values(const Problem& problem, std::string_view name, int64_t experts) {
  const Tensor tensor = problem.find(name);
  if (!tensor) return {};
  if (tensor.shape() != Shape{experts}) {
    refuse("'{}' has shape {}; it must be [{}], one value for each expert", name, to_string(tensor.shape()),
           experts);
  }
  return to_floats(tensor);
}

Tensor logits_from_x(const Router& router, const Problem& problem) {
  const Tensor x = problem.find("x");
  const Tensor weight = problem.find("router_weight");
  if (!x || !weight) refuse("routing needs 'logits', or 'x' and 'router_weight'");
  if (x.rank() != 2 || weight.rank() != 2 || x.dim(1) != weight.dim(1)) {
    refuse("'x' {} and 'router_weight' {} must be [tokens,hidden] and [experts,hidden]", to_string(x.shape()),
           to_string(weight.shape()));
  }
  const int64_t experts = weight.dim(0);
  const std::vector<float> bias = per_expert_values(problem, "router_bias", experts);
  Tensor logits(DType::F32, {x.dim(0), experts});
  if (logits.size() == 0) return logits;

  const std::span<float> values = logits.mutable_values<float>();
  multiply(dense_matrix(x), dense_matrix(weight), GemmArithmetic(), kBf16, values);
  if (!bias.empty()) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += bias[i % experts];
  }
  round_all(*router.logits_dtype, values);
  return logits;
}

}  // namespace

Tensor router_logits(const Router& router, const Problem& problem) {
  const Tensor logits = problem.find("logits");
  if (!logits) return logits_from_x(router, problem);
  if (logits.rank() != 2)
    refuse("'logits' has shape {}; it must be [tokens,experts]", to_string(logits.shape()));
  return f32_tensor(logits.shape(), to_floats(logits));
}

std::vector<float> selection_bias(const Router& router, const Problem& problem, int64_t experts) {
  std::vector<float> bias = per_expert_values(problem, "bias", experts);
  if (!bias.empty() && router.score == Score::SparseMixer)
    refuse("routing score sparsemixer takes no 'bias'");
  round_all(*router.bias_dtype, bias);
  return bias;
}

std::vector<float> expert_scales(const Problem& problem, int64_t experts) {
  return per_expert_values(problem, "expert_scale", experts);
}

std::optional<std::vector<int64_t>> hashed_ids(const Router& router, const Problem& problem, int64_t tokens,
                                               int64_t experts) {
  const Tensor table = problem.find("tid2eid");
  const Tensor input_ids = problem.find("input_ids");
  if (!table && !input_ids) return std::nullopt;
  if (!table || !input_ids) refuse("hash routing needs both 'tid2eid' and 'input_ids'");
  if (table.rank() != 2 || table.dim(1) != router.top_k || input_ids.shape() != Shape{tokens}) {
    refuse("'tid2eid' {} and 'input_ids' {} must be [vocabulary,{}] and [{}]", to_string(table.shape()),
           to_string(input_ids.shape()), router.top_k, tokens);
  }
  std::vector<int64_t> rows = to_integers(input_ids);
  rows.resize(routed_tokens(router, tokens));
  for (const int64_t row : rows) {
    if (row < 0 || row >= table.dim(0)) {
      refuse("'input_ids' holds {}, but 'tid2eid' has {} rows", row, table.dim(0));
    }
  }
  std::vector<int64_t> ids = to_integers(table.gather(rows));
  for (const int64_t id : ids) {
    if (id < 0 || id >= experts) refuse("'tid2eid' holds {}, but there are {} experts", id, experts);
  }
  return ids;
}

}  // namespace moecheck
