#include "cases/rank_split.h"

#include <fmt/core.h>

#include <algorithm>

#include "cases/generate/case_line.h"
#include "cases/mapped_experts.h"
#include "cases/tokens.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

const Collective& collective_of(const Problem& problem) { return layer_spec(problem).collective.value(); }

Tensor expert_map_of(const Problem& problem, int64_t rank) {
  return make_expert_map(layer_spec(problem).physical_experts(), {rank_count(problem), rank},
                         collective_of(problem).placement);
}

Case with_own_tokens(const Case& whole, int64_t rank) {
  const TokenRange range = token_ranges(whole.problem).at(rank);
  Case own = whole;
  for (auto& [name, tensor] : own.problem.inputs) tensor = tensor.slice(range.begin, range.end);
  layer_spec(own.problem).collective.value().spread.reset();
  own.recorded.clear();
  return own;
}

// All other outputs have one row for each token, or for each route.
bool is_per_tensor_scale(const Problem& problem, const std::string& name) {
  return name.ends_with("_scale") && scheme_of(problem).value().activations.per_tensor();
}

}  // namespace

int64_t rank_count(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->collective && layer->collective->spread ? layer->collective->ranks : 0;
}

std::vector<TokenRange> token_ranges(const Problem& problem) {
  return token_ranges(collective_of(problem), token_count(problem));
}

int64_t most_tokens_of_a_rank(const Problem& problem) {
  if (rank_count(problem) == 0) return token_count(problem);
  return std::ranges::max(token_ranges(problem), {}, &TokenRange::size).size();
}

Case given_to_rank(const Case& whole, int64_t rank) {
  const int64_t ranks = rank_count(whole.problem);
  Case given = with_own_tokens(whole, rank);
  const Tensor map = expert_map_of(whole.problem, rank);
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < map.size(); ++id) {
    if (map.values<int32_t>()[id] >= 0) ids.push_back(id);
  }
  replace_experts(given,
                  fmt::format("rank {} of {}, {}", rank, ranks,
                              kPlacementNames.name(collective_of(whole.problem).placement)),
                  std::ssize(ids),
                  [store = whole.problem.experts, ids](int64_t local) { return store->expert(ids[local]); });
  given.problem.weights["expert_map"] = map;
  layer_spec(given.problem).ep = {ranks, rank};
  return given;
}

Case judged_on_rank(const Case& whole, int64_t rank) {
  Case own = with_own_tokens(whole, rank);
  if (own.sampled_rows) own.sampled_rows = ceil_div(*own.sampled_rows, rank_count(whole.problem));
  return own;
}

TensorMap join_outputs(const Problem& whole, const std::vector<TensorMap>& by_rank) {
  TensorMap joined;
  for (const auto& [name, first] : by_rank.front()) {
    if (!std::ranges::all_of(by_rank, [&](const TensorMap& outputs) { return outputs.contains(name); }))
      continue;
    if (is_per_tensor_scale(whole, name)) {
      joined[name] = by_rank.back().at(name);
      continue;
    }
    Shape shape = first.shape();
    shape[0] = 0;
    for (const TensorMap& outputs : by_rank) shape[0] += outputs.at(name).dim(0);
    Tensor& tensor = joined[name] = Tensor::uninitialized(first.dtype(), shape);
    auto next = tensor.mutable_bytes().begin();
    for (const TensorMap& outputs : by_rank) next = std::ranges::copy(outputs.at(name).bytes(), next).out;
  }
  return joined;
}

TensorMap outputs_of_rank(const Problem& whole, const TensorMap& outputs, int64_t rank) {
  const TokenRange range = token_ranges(whole).at(rank);
  TensorMap own = outputs;
  for (auto& [name, tensor] : own) {
    if (is_per_tensor_scale(whole, name)) continue;
    const int64_t rows = tensor.dim(0) / std::max<int64_t>(token_count(whole), 1);
    tensor = tensor.slice(range.begin * rows, range.end * rows);
  }
  return own;
}

std::string line_with_rank(const Case& whole, int64_t rank) {
  const std::string key = fmt::format(" ranks={} ", rank_count(whole.problem));
  std::string line = whole.line;
  const size_t at = line.find(key);
  if (at == std::string::npos) return fmt::format("{}{}rank={}", line, key, rank);
  return line.insert(at + key.size(), fmt::format("rank={} ", rank));
}

}  // namespace moecheck
