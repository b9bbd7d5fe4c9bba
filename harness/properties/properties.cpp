#include "harness/properties/properties.h"

#include <algorithm>
#include <cmath>

#include "harness/properties/ranks.h"
#include "harness/worker/available_memory.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Large and finite in every float type: a maximum or a comparison may swallow the first poison, which is NaN.
constexpr uint8_t kFinitePoison = 0x4B;
// Properties that need other weights send so many bytes at most, and those that add tokens stay under these.
constexpr double kMostWeightBytesResent = 64e6;
constexpr double kMostProductsInAddedCall = 2e10;
constexpr double kMostBytesInAddedCall = 256e6;

bool is_layer(const FirstCall& first) { return op_of(first.test.problem) == Op::MoeLayer; }

double token_bytes(const Problem& problem) {
  return byte_size(types_of(problem.inputs)) + byte_size(output_types(problem));
}

int64_t within_capacity(const Problem& problem, int64_t count) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr ? std::min(count, layer->capacity.value_or(count)) : count;
}

bool affords_batch(const Problem& problem, int64_t count) {
  const auto tokens = static_cast<double>(token_count(problem));
  const auto wanted = static_cast<double>(count);
  if (count > within_capacity(problem, count)) return false;
  return wanted <= tokens || (wanted * products_per_token(problem) <= kMostProductsInAddedCall &&
                              wanted / tokens * token_bytes(problem) <= kMostBytesInAddedCall);
}

bool affords_other_weights(const FirstCall& first) {
  const Problem& problem = first.test.problem;
  return is_layer(first) && token_count(problem) > 0 &&
         expert_bytes(problem) + byte_size(types_of(problem.weights)) <= kMostWeightBytesResent &&
         token_bytes(problem) <= kMostBytesInAddedCall;
}

// A backend may claim it for some batch sizes only.
bool claims_batch_invariance(const FirstCall& first, const Case& test) {
  return !tokens_share_a_scale(test.problem) &&
         first.backend.accept(test, first.tactic).claims.batch_invariant;
}

// The same tokens in another batch. Without a `property` of its own, the call is only for the claim.
bool run_batch(Prober& prober, const std::string& property, Occasion occasion, int64_t count) {
  const FirstCall& first = prober.first();
  const Variant batch = batch_from_the_end(first.test, count);
  const bool claimed = first.claims.batch_invariant && claims_batch_invariance(first, batch.test);
  if (!claimed) return !property.empty() && prober.run({property, occasion}, batch);
  const bool right = prober.run({"batch-invariant", occasion, true}, batch);
  if (right && !property.empty()) prober.note(property);
  return right;
}

// The first call once more.
PropertyCall repeat_probe(const FirstCall& first, std::string property, Occasion occasion) {
  return {std::move(property), occasion, first.claims.deterministic};
}

void probe_rerun(Prober& prober) {
  const FirstCall& first = prober.first();
  prober.run(
      repeat_probe(first, first.claims.deterministic ? "deterministic" : "rerun", {CallKind::Repeated}),
      unchanged(first.test), {.poison = kFinitePoison});
}

// An overflow may be right, so such rows go to the verdict.
void probe_finite_rows(Prober& prober) {
  const FirstCall& first = prober.first();
  const auto is_finite = [](const Tensor& row) {
    return std::ranges::all_of(to_floats(row), [](float value) { return std::isfinite(value); });
  };
  const Tensor& out = first.outputs.at("out");
  const Tensor x = first.test.problem.find("x");
  std::vector<ChangedRow> rows;
  for (int64_t row = 0; row < out.dim(0); ++row) {
    if (!is_finite(out[row]) && is_finite(x[row])) rows.push_back({row, static_cast<double>(row)});
  }
  const PropertyCall probe{"finite-rows", {CallKind::RowsNotFinite}};
  if (rows.empty() || prober.judge(probe, first.test, first.outputs, farthest_rows(rows)))
    prober.note(probe.property);
}

void probe_permutation(Prober& prober) {
  const Problem& problem = prober.first().test.problem;
  if (!prober.holds() || token_count(problem) < 2 || !can_move_tokens(problem)) return;
  // The tokens in their new order, and the buffers of the call.
  if (!fits_in_memory(static_cast<int64_t>(4 * token_bytes(problem)))) return;
  run_batch(prober, "token-order", {CallKind::TokensReversed}, token_count(problem));
}

bool probe_batch(Prober& prober, const std::string& property, int64_t count) {
  const Problem& problem = prober.first().test.problem;
  if (!prober.holds() || count == token_count(problem) || !can_move_tokens(problem) ||
      !affords_batch(problem, count)) {
    return false;
  }
  return run_batch(prober, property, {CallKind::OtherBatch, count}, count);
}

bool probe_larger_batch(Prober& prober) {
  const Problem& problem = prober.first().test.problem;
  const int64_t tokens = token_count(problem);
  const int64_t allowed = within_capacity(problem, 2 * tokens + 15);
  return allowed > tokens && probe_batch(prober, "larger-batch", allowed);
}

void probe_smaller_batches(Prober& prober, bool after_larger) {
  const FirstCall& first = prober.first();
  const int64_t tokens = token_count(first.test.problem);
  if (tokens > 1) {
    probe_batch(prober, "small-after-large", std::min<int64_t>(tokens / 2, 3));
  } else if (after_larger) {
    prober.run(repeat_probe(first, "small-after-large", {CallKind::AfterLarger}), unchanged(first.test));
  }
  if (!first.claims.batch_invariant) return;
  for (const int64_t count : {1, 4, 16, 64, 257}) probe_batch(prober, "", count);
}

// Of the same shapes, and with other loads on the experts.
std::optional<Variant> new_inputs(const FirstCall& first, const std::optional<Variant>& reversed) {
  const int64_t tokens = token_count(first.test.problem);
  if (tokens > 1 && can_move_tokens(first.test.problem)) return batch_from_the_end(first.test, tokens, 2);
  if (!reversed) return std::nullopt;
  Variant variant{first.test};
  variant.test.problem.inputs = reversed->test.problem.inputs;
  return variant;
}

// The larger call lies between two replays, since it may replace a buffer whose address the graph holds.
// Returns whether there was one.
bool probe_graph_and_larger_batch(Prober& prober, const std::optional<Variant>& reversed) {
  const FirstCall& first = prober.first();
  const bool affordable = token_bytes(first.test.problem) <= kMostBytesInAddedCall;
  if (!affordable || !prober.capture({"graph-replay", {CallKind::Capture}}))
    return probe_larger_batch(prober);
  const Variant same = unchanged(first.test);
  prober.replay({"graph-replay", {CallKind::Replay}}, same);
  if (const std::optional<Variant> fresh = new_inputs(first, reversed))
    prober.replay({"graph-new-inputs", {CallKind::ReplayOtherInputs}}, *fresh);
  const bool larger = probe_larger_batch(prober);
  if (larger) prober.replay({"graph-after-larger", {CallKind::ReplayAfterLarger}}, same);
  if (reversed) prober.replay({"graph-reload", {CallKind::ReplayAfterReload}}, *reversed);
  prober.release_graph({"graph-replay", {CallKind::GraphRelease}});
  return larger;
}

void probe_two_weight_sets(Prober& prober, const Variant& reversed) {
  const FirstCall& first = prober.first();
  const RunOptions keep{.keep_weights = true};
  if (!prober.run({"expert-order", {CallKind::ExpertsReversed}}, reversed, keep)) return;
  prober.run(repeat_probe(first, "two-weight-sets", {CallKind::AfterOtherWeights}), unchanged(first.test),
             keep);
}

void probe_nan(Prober& prober) {
  const FirstCall& first = prober.first();
  if (!prober.holds() || !is_layer(first) || token_bytes(first.test.problem) > kMostBytesInAddedCall) return;
  if (const std::optional<Variant> variant = with_nan_rows(first.test))
    prober.run({"nan-rows", {CallKind::NanRows}}, *variant);
  if (!affords_other_weights(first)) return;
  if (const std::optional<Variant> variant = with_nan_experts(first.test))
    prober.run({"nan-experts", {CallKind::NanExperts}}, *variant);
}

void probe_the_rest(Prober& prober) {
  const FirstCall& first = prober.first();
  const bool other_weights = affords_other_weights(first);
  const std::optional<Variant> reversed = other_weights ? with_experts_reversed(first.test) : std::nullopt;
  probe_smaller_batches(prober, probe_graph_and_larger_batch(prober, reversed));
  if (reversed) probe_two_weight_sets(prober, *reversed);
  probe_nan(prober);
  if (!other_weights) return;
  probe_expert_ranks(prober);
  probe_tensor_ranks(prober);
}

}  // namespace

PropertyReport check_properties(const FirstCall& first, Properties wanted) {
  if (wanted == Properties::None) return {};
  Prober prober(first);
  const bool sampled = is_layer(first) && first.test.sampled_rows;
  if (sampled) probe_finite_rows(prober);
  probe_rerun(prober);
  if (sampled || wanted == Properties::All) probe_permutation(prober);
  if (wanted == Properties::All) probe_the_rest(prober);
  return prober.take_report();
}

}  // namespace moecheck
