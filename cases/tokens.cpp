#include "cases/tokens.h"

namespace moecheck {
namespace {

bool has_per_tensor_activations(const Problem& problem) {
  return scheme_of(problem).value_or(Scheme()).activations.per_tensor();
}

}  // namespace

int64_t ownership_period(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->shared_fused ? layer->ep.size : 1;
}

int64_t token_count(const Problem& problem) {
  for (const auto& [name, tensor] : problem.inputs) {
    if (is_per_token(problem, name)) return tensor.dim(0);
  }
  return 0;
}

bool is_per_token(const Problem& problem, std::string_view name) {
  if (name == "a_scale" || name == "scale") return !has_per_tensor_activations(problem);
  if (name == "a_scale2") return scheme_of(problem).value().activations.global_per_row;
  if (op_of(problem) == Op::Align) return name == "topk_ids";
  return op_of(problem) != Op::Layout;
}

bool tokens_share_a_scale(const Problem& problem) {
  if (op_of(problem) == Op::Gemm) return false;
  const LayerSpec* layer = find_layer(problem);
  return (layer != nullptr && layer->shared_scheme && layer->shared_scheme->activations.per_tensor()) ||
         (has_per_tensor_activations(problem) &&
          !((problem.find("x_scale") || op_of(problem) == Op::ActivationQuantize) &&
            (problem.find("act_scale") || op_of(problem) == Op::Quantize)));
}

bool results_follow_tokens(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  if (layer == nullptr) return op_of(problem) != Op::Align;
  // A token's row picks the copy, and so the rank.
  return layer->redundant == 0 || (layer->ep.size == 1 && !layer->collective);
}

bool can_move_tokens(const Problem& problem) {
  return token_count(problem) >= ownership_period(problem) &&
         !router_of(problem).value_or(Router()).valid_tokens;
}

Case with_tokens(const Case& test, const std::vector<int64_t>& tokens) {
  Case result = test;
  for (auto& [name, tensor] : result.problem.inputs) {
    if (is_per_token(test.problem, name)) tensor = tensor.gather(tokens);
  }
  return result;
}

}  // namespace moecheck
