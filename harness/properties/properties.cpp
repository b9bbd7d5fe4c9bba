#include "harness/properties/properties.h"

#include <algorithm>
#include <cmath>

#include "harness/backend/available_memory.h"
#include "harness/properties/ranks.h"
#include "reference/exchange/kernel_form.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Large and finite in every float type: a maximum or a comparison may swallow the first poison, which is NaN.
constexpr uint8_t kFinitePoison = 0x4B;
// Properties that add tokens stay under these.
constexpr double kMostProductsInAddedCall = 2e10;
constexpr double kMostBytesInAddedCall = 256e6;

bool is_layer(const FirstCall& first) { return op_of(first.test.problem) == Op::MoeLayer; }

double token_bytes(const Problem& problem) {
  return byte_size(kernel_input_types(problem)) + byte_size(kernel_output_types(problem));
}

int64_t within_capacity(const FirstCall& first, int64_t count) {
  const LayerSpec* layer = find_layer(first.test.problem);
  if (layer == nullptr) return count;
  const auto& limits = first.backend.description().limits.largest;
  return std::min(
      {count, layer->capacity.value_or(count), limits.contains("tokens") ? limits.at("tokens") : count});
}

bool affords_batch(const FirstCall& first, int64_t count) {
  const Problem& problem = first.test.problem;
  const auto tokens = static_cast<double>(token_count(problem));
  const auto wanted = static_cast<double>(count);
  if (count > within_capacity(first, count)) return false;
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
bool run_batch(PropertyChecker& checker, const std::string& property, Occasion occasion, int64_t count) {
  const FirstCall& first = checker.first();
  const Variant batch = batch_from_the_end(first.test, count);
  const bool claimed = first.claims.batch_invariant && claims_batch_invariance(first, batch.test);
  if (!claimed) return !property.empty() && checker.run({property, occasion}, batch);
  const bool right = checker.run({"batch-invariant", occasion, true}, batch);
  if (right && !property.empty()) checker.note(property);
  return right;
}

// The first call once more.
PropertyCall repeat_probe(const FirstCall& first, std::string property, Occasion occasion) {
  return {std::move(property), occasion, first.claims.deterministic};
}

void probe_rerun(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
  checker.run(
      repeat_probe(first, first.claims.deterministic ? "deterministic" : "rerun", {CallKind::Repeated}),
      unchanged(first.test), {.poison = kFinitePoison});
}

// An overflow may be right, so such rows go to the verdict.
void probe_finite_rows(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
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
  if (rows.empty() || checker.judge(probe, first.test, first.outputs, farthest_rows(rows)))
    checker.note(probe.property);
}

void probe_permutation(PropertyChecker& checker) {
  const Problem& problem = checker.first().test.problem;
  if (!checker.holds() || token_count(problem) < 2 || !can_move_tokens(problem)) return;
  // The tokens in their new order, and the buffers of the call.
  if (!fits_in_memory(static_cast<int64_t>(4 * token_bytes(problem)))) return;
  run_batch(checker, "token-order", {CallKind::TokensReversed}, token_count(problem));
}

bool probe_batch(PropertyChecker& checker, const std::string& property, int64_t count) {
  const Problem& problem = checker.first().test.problem;
  if (!checker.holds() || count == token_count(problem) || !can_move_tokens(problem) ||
      !affords_batch(checker.first(), count)) {
    return false;
  }
  return run_batch(checker, property, {CallKind::OtherBatch, count}, count);
}

bool probe_larger_batch(PropertyChecker& checker) {
  const Problem& problem = checker.first().test.problem;
  const int64_t tokens = token_count(problem);
  const int64_t allowed = within_capacity(checker.first(), 2 * tokens + 15);
  return allowed > tokens && probe_batch(checker, "larger-batch", allowed);
}

void probe_smaller_batches(PropertyChecker& checker, bool after_larger) {
  const FirstCall& first = checker.first();
  const int64_t tokens = token_count(first.test.problem);
  if (tokens > 1) {
    probe_batch(checker, "small-after-large", std::min<int64_t>(tokens / 2, 3));
  } else if (after_larger) {
    checker.run(repeat_probe(first, "small-after-large", {CallKind::AfterLarger}), unchanged(first.test));
  }
  if (!first.claims.batch_invariant) return;
  for (const int64_t count : {1, 4, 16, 64, 257}) probe_batch(checker, "", count);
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
bool probe_graph_and_larger_batch(PropertyChecker& checker, const std::optional<Variant>& reversed) {
  const FirstCall& first = checker.first();
  const bool affordable = token_bytes(first.test.problem) <= kMostBytesInAddedCall;
  if (!affordable || !checker.capture({"graph-replay", {CallKind::Capture}}))
    return probe_larger_batch(checker);
  const Variant same = unchanged(first.test);
  checker.replay({"graph-replay", {CallKind::Replay}}, same);
  if (const std::optional<Variant> fresh = new_inputs(first, reversed))
    checker.replay({"graph-new-inputs", {CallKind::ReplayOtherInputs}}, *fresh);
  const bool larger = probe_larger_batch(checker);
  if (larger) checker.replay({"graph-after-larger", {CallKind::ReplayAfterLarger}}, same);
  if (reversed) checker.replay({"graph-reload", {CallKind::ReplayAfterReload}}, *reversed);
  checker.release_graph({"graph-replay", {CallKind::GraphRelease}});
  return larger;
}

void probe_two_weight_sets(PropertyChecker& checker, const std::optional<Variant>& reversed) {
  const FirstCall& first = checker.first();
  const RunOptions keep{.keep_weights = true};
  if (!reversed || !checker.run({"expert-order", {CallKind::ExpertsReversed}}, *reversed, keep)) return;
  checker.run(repeat_probe(first, "two-weight-sets", {CallKind::AfterOtherWeights}), unchanged(first.test),
              keep);
  checker.run_if_able({"weights-rewritten", {CallKind::AfterRewrite}}, *reversed, {.rewrite_weights = true});
}

void probe_side_stream(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
  if (first.backend.description().device.streams)
    checker.run(repeat_probe(first, "side-stream", {CallKind::SideStream}), unchanged(first.test),
                {.side_stream = true});
}

void probe_soak(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
  // The expected result, the farthest one and a call's own, beside the buffers of the call.
  if (token_count(first.test.problem) > 0 &&
      fits_in_memory(static_cast<int64_t>(6 * token_bytes(first.test.problem))))
    checker.repeat_often(repeat_probe(first, "soak", {CallKind::Soaked}));
}

void probe_nan(PropertyChecker& checker) {
  const FirstCall& first = checker.first();
  if (!checker.holds() || token_bytes(first.test.problem) > kMostBytesInAddedCall) return;
  if (const std::optional<Variant> variant = with_nan_rows(first.test))
    checker.run({"nan-rows", {CallKind::NanRows}}, *variant);
  if (!affords_other_weights(first)) return;
  if (const std::optional<Variant> variant = with_nan_experts(first.test))
    checker.run({"nan-experts", {CallKind::NanExperts}}, *variant);
}

// What properties hand on to later ones.
struct PropertyRun {
  PropertyChecker checker;
  std::optional<Variant> reversed;  // the case with its experts in reverse order, if there is one
  bool ran_larger_batch = false;
};

bool is_sampled(const FirstCall& first) { return is_layer(first) && first.test.sampled_rows; }

struct Property {
  Properties level;                   // the least at which it runs
  bool (*applies)(const FirstCall&);  // null: to every case
  void (*check)(PropertyRun&);
};

template <void (*kProbe)(PropertyChecker&)>
void alone(PropertyRun& run) {
  kProbe(run.checker);
}

// In the order in which they run. Where rows are only sampled, another order of tokens covers the rest.
constexpr auto kProperties = std::to_array<Property>({
    {Properties::Cheap, is_sampled, alone<probe_finite_rows>},
    {Properties::Cheap, nullptr, alone<probe_rerun>},
    {Properties::Cheap, is_sampled, alone<probe_permutation>},
    {Properties::Soak, [](const FirstCall& first) { return writes_plain_out(first.test.problem); },
     alone<probe_soak>},
    {Properties::All, nullptr, alone<probe_side_stream>},
    {Properties::All, [](const FirstCall& first) { return !is_sampled(first); }, alone<probe_permutation>},
    {Properties::All, nullptr,
     [](PropertyRun& run) {
       run.ran_larger_batch = probe_graph_and_larger_batch(run.checker, run.reversed);
     }},
    {Properties::All, nullptr,
     [](PropertyRun& run) { probe_smaller_batches(run.checker, run.ran_larger_batch); }},
    {Properties::All, nullptr, [](PropertyRun& run) { probe_two_weight_sets(run.checker, run.reversed); }},
    {Properties::All, is_layer, alone<probe_nan>},
    {Properties::All, affords_other_weights, alone<probe_expert_ranks>},
    {Properties::All, affords_other_weights, alone<probe_tensor_ranks>},
});

}  // namespace

PropertyReport check_properties(const FirstCall& first, Properties wanted) {
  PropertyRun run{PropertyChecker(first)};
  if (wanted >= Properties::All && affords_other_weights(first))
    run.reversed = with_experts_reversed(first.test);
  for (const Property& property : kProperties) {
    if (property.level <= wanted && (property.applies == nullptr || property.applies(first)))
      property.check(run);
  }
  return run.checker.take_report();
}

}  // namespace moecheck
