#include "harness/properties/checker.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "harness/properties/soak.h"
#include "harness/verdicts/compare.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

constexpr int64_t kMostRowsJudged = 8;
constexpr int64_t kMostElementsShown = int64_t{1} << 24;
constexpr double kFarthest = std::numeric_limits<double>::infinity();

double tensor_distance(const Tensor& first, const Tensor& second) {
  if (first == second) return 0;
  return holds_floats(first.dtype()) ? row_distance(to_floats(first), to_floats(second)) : kFarthest;
}

struct Changes {
  std::string result;  // the first that differs; empty if none does
  std::vector<ChangedRow> rows;
};

Changes find_changes(const Variant& variant, const TensorMap& first, const TensorMap& second) {
  const Problem& problem = variant.test.problem;
  for (const auto& [name, type] : output_types(problem)) {
    const Tensor& before = first.at(name);
    const Tensor& after = second.at(name);
    if (!is_per_token(problem, name)) {
      if (tensor_distance(before, after) > 0) return {name};
      continue;
    }
    Changes changes{name};
    const size_t row_bytes = after.bytes().size() / std::max<int64_t>(after.dim(0), 1);
    for (int64_t row = 0; row < std::ssize(variant.origins) && row_bytes > 0; ++row) {
      if (std::memcmp(&before.bytes()[variant.origins[row] * row_bytes], &after.bytes()[row * row_bytes],
                      row_bytes) == 0)
        continue;
      const double distance = tensor_distance(before[variant.origins[row]], after[row]);
      if (distance > 0) changes.rows.push_back({row, distance});
    }
    if (!changes.rows.empty()) return changes;
  }
  return {};
}

std::vector<int64_t> origins_of(const Variant& variant, std::vector<int64_t> rows) {
  for (int64_t& row : rows) row = variant.origins[row];
  return rows;
}

std::optional<Mismatch> changed_bits(const Variant& variant, const Changes& changes, const Tensor& first,
                                     const Tensor& second) {
  if (changes.rows.empty() || !holds_floats(first.dtype())) return std::nullopt;
  const Format& format = float_format(first.dtype());
  if (second.size() <= kMostElementsShown) {
    return compare_bits(
        {changes.result, &format, decoded(format, first.gather(variant.origins)), decoded(format, second)});
  }
  const std::vector<int64_t> rows = farthest_rows(changes.rows);
  return compare_bits({changes.result, &format, decoded(format, first.gather(origins_of(variant, rows))),
                       decoded(format, second.gather(rows)), rows});
}

std::vector<int64_t> spread_rows(int64_t count) {
  const int64_t wanted = std::min(count, kMostRowsJudged);
  std::vector<int64_t> rows(wanted);
  for (int64_t i = 0; i < wanted; ++i) rows[i] = (i + 1) * count / wanted - 1;
  return rows;
}

}  // namespace

std::vector<int64_t> farthest_rows(std::vector<ChangedRow> changed) {
  std::ranges::sort(changed, {}, [](const ChangedRow& row) { return std::pair(-row.distance, row.row); });
  std::vector<int64_t> rows(std::min(std::ssize(changed), kMostRowsJudged));
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = changed[i].row;
  std::ranges::sort(rows);
  return rows;
}

std::vector<int64_t> farthest_rows(const Tensor& first, const Tensor& second) {
  std::vector<ChangedRow> changed;
  for (int64_t row = 0; row < first.dim(0); ++row) {
    if (const double distance = tensor_distance(first[row], second[row]); distance > 0)
      changed.push_back({row, distance});
  }
  return farthest_rows(std::move(changed));
}

bool PropertyChecker::run(const PropertyCall& probe, const Variant& variant, RunOptions options) {
  std::optional<TensorMap> outputs =
      outputs_of(probe, variant.spoiled.value_or(variant.test), std::move(options));
  return outputs && compare(probe, variant, std::move(*outputs));
}

bool PropertyChecker::replay(const PropertyCall& probe, const Variant& variant) {
  if (!holds()) return false;
  std::optional<TensorMap> outputs = take_outputs(probe, variant.test, first_.backend.replay(variant.test));
  return outputs && compare(probe, variant, std::move(*outputs));
}

bool PropertyChecker::capture(const PropertyCall& probe) {
  if (!holds() || !first_.backend.description().device.graphs) return false;
  const Completion captured = first_.backend.capture(first_.test, first_.tactic, {.stages = first_.stages});
  return take_outputs(probe, first_.test, {captured}).has_value();
}

// The calls show no routing, so one that differs is judged by `out` alone.
bool PropertyChecker::repeat_often(const PropertyCall& probe) {
  if (!holds()) return false;
  const Repeats repeats = soak(first_.backend, first_.test, first_.tactic, first_.outputs.at("out"));
  if (!take_outputs(probe, first_.test, {repeats})) return false;
  if (compare(probe, unchanged(first_.test), {{"out", repeats.drift.farthest}})) return true;
  // Unless it was the first call that proved wrong.
  if (!holds() && report_.breach->failure.occasion == probe.occasion)
    report_.breach->failure.recurrence = count_wrong(repeats.drift);
  return false;
}

bool PropertyChecker::run_if_able(const PropertyCall& probe, const Variant& variant, RunOptions options) {
  const bool right = run(probe, variant, std::move(options));
  std::erase_if(report_.missed,
                [&](const MissedCheck& missed) { return missed.check == probe.property && missed.refused; });
  return right;
}

void PropertyChecker::release_graph(const PropertyCall& probe) {
  const Completion released = first_.backend.release_graph();
  if (holds()) take_outputs(probe, first_.test, {released});
}

std::optional<TensorMap> PropertyChecker::outputs_of(const PropertyCall& probe, const Case& test,
                                                     RunOptions options) {
  if (!holds()) return std::nullopt;
  options.stages = first_.stages;
  if (!options.stages.empty()) {
    const Acceptance acceptance = first_.backend.accept(test, first_.tactic);
    std::erase_if(options.stages, [&](const std::string& stage) {
      return std::ranges::count(acceptance.stages, stage) == 0;
    });
  }
  return take_outputs(probe, test, first_.backend.run(test, first_.tactic, options));
}

bool PropertyChecker::judge(const PropertyCall& probe, const Case& test, const TensorMap& outputs,
                            const std::vector<int64_t>& rows) {
  if (!holds()) return false;
  Judgement judgement = first_.judge(test, outputs, rows);
  if (const Failure* failure = judgement.outcome.failure()) {
    fail(probe, {*failure, test, outputs, std::move(judgement.mismatch)});
  } else if (judgement.status() != Status::Pass) {
    miss(probe, judgement.outcome);
  }
  return judgement.status() == Status::Pass;
}

PropertyReport PropertyChecker::take_report() {
  std::erase_if(report_.missed, [&](const MissedCheck& missed) {
    return std::ranges::count(report_.checks, missed.check) > 0;
  });
  return std::move(report_);
}

void PropertyChecker::miss(const PropertyCall& probe, const Outcome& outcome) {
  if (std::ranges::count(report_.missed, probe.property, &MissedCheck::check) == 0)
    report_.missed.push_back({probe.property, outcome.message(), outcome.status() == Status::Unsupported});
}

void PropertyChecker::note(const std::string& check) {
  if (std::ranges::count(report_.checks, check) == 0) report_.checks.push_back(check);
}

std::optional<TensorMap> PropertyChecker::take_outputs(const PropertyCall& probe, const Case& test,
                                                       RunResult result) {
  for (const std::string& check : result.checks) note(check);
  if (result.ok()) return std::move(result.outputs);
  if (const Failure* failure = result.failure()) {
    fail(probe, {*failure, test, result.outputs});
  } else {
    miss(probe, *result.setback);
  }
  return std::nullopt;
}

// Rows with the first call's bits have been judged already.
bool PropertyChecker::compare(const PropertyCall& probe, const Variant& variant, TensorMap outputs) {
  const int64_t tokens = token_count(variant.test.problem);
  if (std::ssize(variant.origins) != tokens) {
    if (!judge(probe, variant.test, outputs, spread_rows(tokens))) return false;
    note(probe.property);
    return true;
  }
  // Whatever the bits are, no further call would follow from them.
  if (first_.is_rehearsal && probe.same_bits) return true;
  if (!variant.spoiled_rows.empty()) outputs.at("out") = outputs.at("out").clone();
  for (const int64_t row : variant.spoiled_rows)
    std::ranges::copy(first_.outputs.at("out")[row].bytes(), outputs.at("out")[row].mutable_bytes().begin());

  const Changes changes = find_changes(variant, first_.outputs, outputs);
  if (!changes.result.empty() && probe.same_bits) {
    std::optional<Mismatch> mismatch =
        changed_bits(variant, changes, first_.outputs.at(changes.result), outputs.at(changes.result));
    const Failure failure{
        .kind = FailureKind::ChangedBits, .stage = mismatch ? mismatch->stage : "", .tensor = changes.result};
    fail(probe, {failure, variant.test, outputs, std::move(mismatch)});
    return false;
  }
  if (!changes.result.empty()) {
    const std::vector<int64_t> rows = farthest_rows(changes.rows);
    // Of a sampled case, it may be the first call that is wrong.
    if (first_.test.sampled_rows) {
      const std::vector<int64_t> origins = origins_of(variant, rows);
      const std::set<int64_t> ascending(origins.begin(), origins.end());
      judge({probe.property, {CallKind::RowsOutsideSample}}, first_.test, first_.outputs,
            {ascending.begin(), ascending.end()});
    }
    if (!judge(probe, variant.test, outputs, rows)) return false;
  }
  note(probe.property);
  return true;
}

void PropertyChecker::fail(const PropertyCall& probe, Breach breach) {
  note(probe.property);
  breach.failure.verdict = Verdict::Property;
  breach.failure.property = probe.property;
  breach.failure.occasion = probe.occasion;
  report_.breach = std::move(breach);
}

}  // namespace moecheck
