#include "harness/runs/shard.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "cases/generate/recipe.h"
#include "cases/tokens.h"
#include "harness/runs/selection.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// Only their ratios matter. The reference is most of a case's time, whatever the backend.
constexpr double kSecondsPerCase = 0.02;
constexpr double kSecondsPerProduct = 1e-9;
constexpr double kSecondsPerTokenByte = 1e-7;
constexpr double kSecondsPerWeightByteUsed = 2e-9;
constexpr double kSecondsPerWeightByteMade = 5e-9;

// With several pieces to a shard, the small ones even out the large.
constexpr double kPiecesPerShard = 3;

std::optional<int64_t> whole_number(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

CaseCost loaded_cost(const Problem& problem) {
  const double weight_bytes = expert_bytes(problem) + byte_size(types_of(problem.weights));
  return {static_cast<double>(token_count(problem)) * products_per_token(problem), weight_bytes,
          byte_size(types_of(problem.inputs))};
}

// Cases that share weights and go to one shard.
struct ShardPiece {
  std::vector<size_t> cases;
  double work = 0;
};

// Into even pieces of about `size`, but none so small that making the weights again would outweigh it.
std::vector<ShardPiece> cut_group(const std::vector<Workload>& cases, ShardPiece group, double size) {
  const double setup = cases[group.cases.front()].setup;
  const double wanted = std::min(std::ceil(group.work / size), std::floor(group.work / setup));
  const auto most = static_cast<double>(group.cases.size());
  std::vector<ShardPiece> pieces(wanted > 1 ? static_cast<size_t>(std::min(wanted, most)) : 1);
  std::ranges::stable_sort(group.cases, std::greater(), [&](size_t i) { return cases[i].work; });
  for (const size_t i : group.cases) {
    ShardPiece& least = *std::ranges::min_element(pieces, {}, &ShardPiece::work);
    least.cases.push_back(i);
    least.work += cases[i].work;
  }
  std::erase_if(pieces, [](const ShardPiece& piece) { return piece.cases.empty(); });
  return pieces;
}

std::vector<ShardPiece> cut_into_pieces(const std::vector<Workload>& cases, int64_t shards) {
  // In order of appearance, since the name of a file's weights differs from host to host.
  std::vector<ShardPiece> groups;
  std::map<std::string, size_t> positions;
  double total = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    const auto [position, is_new] = positions.try_emplace(cases[i].weights, groups.size());
    ShardPiece& group = is_new ? groups.emplace_back() : groups[position->second];
    total += cases[i].work + (is_new ? cases[i].setup : 0);
    group.cases.push_back(i);
    group.work += cases[i].work;
  }
  std::vector<ShardPiece> pieces;
  for (const ShardPiece& group : groups) {
    std::ranges::move(cut_group(cases, group, total / (kPiecesPerShard * static_cast<double>(shards))),
                      std::back_inserter(pieces));
  }
  return pieces;
}

}  // namespace

Shard parse_shard(std::string_view text) {
  const size_t slash = text.find('/');
  const std::optional<int64_t> index = whole_number(text.substr(0, slash));
  const std::optional<int64_t> count =
      slash == std::string_view::npos ? std::nullopt : whole_number(text.substr(slash + 1));
  if (!index || !count) refuse("--shard takes I/N, such as 0/4, not '{}'", text);
  if (*count < 1 || *count > kMostShards) refuse("--shard {}: N must be from 1 to {}", text, kMostShards);
  if (*index < 0 || *index >= *count)
    refuse("--shard {}: shards count from 0, so the last is {}/{}", text, *count - 1, *count);
  return {*index, *count};
}

Workload estimate_workload(const SelectedCase& selected) {
  const CaseCost cost = selected.line ? estimate_cost(*selected.line) : loaded_cost(selected.loaded->problem);
  return {.weights = selected.line ? expert_identity(*selected.line) : selected.loaded->weights_id,
          .setup = kSecondsPerWeightByteMade * cost.weight_bytes,
          .work = kSecondsPerCase + kSecondsPerProduct * cost.products +
                  kSecondsPerTokenByte * cost.token_bytes + kSecondsPerWeightByteUsed * cost.weight_bytes};
}

// The longest piece first, each to the shard that would finish it soonest.
std::vector<int64_t> assign_shards(const std::vector<Workload>& cases, int64_t shards) {
  std::vector<ShardPiece> pieces = cut_into_pieces(cases, shards);
  std::ranges::stable_sort(pieces, std::greater(),
                           [&](const ShardPiece& piece) { return piece.work + cases[piece.cases[0]].setup; });
  std::vector<double> loads(shards);
  std::map<std::string, std::set<int64_t>> holders;
  std::vector<int64_t> assigned(cases.size());
  for (const ShardPiece& piece : pieces) {
    const Workload& first = cases[piece.cases[0]];
    std::set<int64_t>& holding = holders[first.weights];
    const auto ready_at = [&](int64_t shard) {
      return loads[shard] + (holding.contains(shard) ? 0 : first.setup);
    };
    int64_t best = 0;
    for (int64_t shard = 1; shard < shards; ++shard) best = ready_at(shard) < ready_at(best) ? shard : best;
    loads[best] = ready_at(best) + piece.work;
    holding.insert(best);
    for (const size_t i : piece.cases) assigned[i] = best;
  }
  return assigned;
}

}  // namespace moecheck
