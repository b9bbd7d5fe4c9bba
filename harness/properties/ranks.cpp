#include "harness/properties/ranks.h"

#include <fmt/core.h>

#include <numeric>

#include "cases/mapped_experts.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/sharding.h"

namespace moecheck {
namespace {

constexpr int64_t kMostRanks = 8;
// A kernel that takes the case may not take narrower halves, and need not have said so.
constexpr int64_t kHalfMultiple = 128;

struct RankCall {
  Case test;
  TensorMap outputs;
  Occasion occasion;
};

Case as_unsharded(const Case& test) {
  Case whole = test;
  whole.problem.weights.erase("expert_map");
  LayerSpec& spec = layer_spec(whole.problem);
  spec.tp = spec.ep = {};
  if (!whole.problem.find("shared_w13")) {
    spec.shared_scheme.reset();
    spec.shared_fused = false;
  }
  return whole;
}

std::vector<ChangedRow> rows_off_the_sum(const Tensor& whole, const std::vector<RankCall>& ranks) {
  std::vector<ChangedRow> changed;
  for (int64_t row = 0; row < whole.dim(0); ++row) {
    std::vector<float> expected = to_floats(whole[row]);
    for (float& value : expected) value += 0.0F;  // a sum keeps no negative zero
    std::vector<float> sum(expected.size());
    for (const RankCall& rank : ranks) {
      const std::vector<float> part = to_floats(rank.outputs.at("out")[row]);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += part[i];
    }
    if (const double distance = row_distance(expected, sum); distance > 0) changed.push_back({row, distance});
  }
  return changed;
}

// Each rank rounds its own part, and under tensor parallelism quantizes it with scales of its own. So where
// the sum is not exact, each call goes to its own verdict.
void require_sum(PropertyChecker& checker, const std::string& property, const Case& whole,
                 const std::optional<TensorMap>& known, Rank tp, Rank ep, Placement placement) {
  std::vector<RankCall> calls;
  for (int64_t index = 0; index < tp.size * ep.size; ++index) {
    RankCall& call =
        calls.emplace_back(whole, TensorMap(), Occasion{CallKind::OnShard, tp.size * ep.size, index});
    try {
      call.test.problem =
          shard_layer(whole.problem, {tp.size, index % tp.size}, {ep.size, index / tp.size}, placement);
    } catch (const InputError&) {
      return;  // its sizes do not divide
    }
    extend_weights_id(call.test, fmt::format("{} {} of {}", property, index, tp.size * ep.size));
    std::optional<TensorMap> outputs = checker.outputs_of({property, call.occasion}, call.test);
    if (!outputs) return;
    call.outputs = std::move(*outputs);
  }
  const Occasion unsharded{CallKind::WholeLayer};
  const std::optional<TensorMap> outputs = known ? known : checker.outputs_of({property, unsharded}, whole);
  if (!outputs) return;
  const std::vector<int64_t> rows = farthest_rows(rows_off_the_sum(outputs->at("out"), calls));
  if (!known) calls.push_back({whole, *outputs, unsharded});
  bool decided = rows.empty();
  for (const RankCall& call : calls) {
    if (!rows.empty()) decided |= checker.judge({property, call.occasion}, call.test, call.outputs, rows);
  }
  if (decided) checker.note(property);
}

}  // namespace

void probe_expert_ranks(PropertyChecker& checker) {
  const Case& test = checker.first().test;
  const LayerSpec& spec = layer_spec(test.problem);
  const Tensor map = test.problem.find("expert_map");
  const std::shared_ptr<const ExpertStore> store = test.problem.experts;
  // The made-up experts of other ranks would be no copies of these.
  if (!map || spec.redundant > 0 || spec.ep.size == 1 || spec.ep.size > kMostRanks || store->count() == 0)
    return;
  Case whole = as_unsharded(test);
  // Shifted from rank to rank, so that no two ranks hold the same experts in the same order.
  replace_experts(whole, "on all ranks", spec.experts, [store, locals = to_integers(map)](int64_t id) {
    return store->expert(locals[id] >= 0 ? locals[id] : (id + id / store->count() + 1) % store->count());
  });
  const bool linear = map == make_expert_map(spec.experts, spec.ep, Placement::Linear);
  require_sum(checker, "ep-sum", whole, std::nullopt, {}, spec.ep,
              linear ? Placement::Linear : Placement::RoundRobin);
}

void probe_tensor_ranks(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
  const LayerSpec& spec = layer_spec(first.test.problem);
  const int64_t half_multiple = std::lcm(kHalfMultiple, first.backend.description().intermediate_multiple);
  // As a whole layer, a later rank's part would gain the zero experts.
  if (spec.zero_experts > 0 && !spec.runs_zero_experts()) return;
  if (first.test.problem.find("expert_map") || spec.ep.size > 1 ||
      spec.intermediate % (2 * half_multiple) != 0)
    return;
  require_sum(checker, "tp-sum", as_unsharded(first.test), first.outputs, {2, 0}, {}, Placement::Linear);
}

}  // namespace moecheck
