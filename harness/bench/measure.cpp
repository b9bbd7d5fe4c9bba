#include "harness/bench/measure.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "cases/tokens.h"
#include "harness/backend/frame.h"
#include "harness/bench/work.h"
#include "harness/median.h"
#include "harness/properties/checker.h"
#include "harness/properties/soak.h"
#include "reference/core/parallel.h"
#include "reference/exchange/kernel_form.h"
#include "reference/layer/layer.h"
#include "reference/ops/ops.h"
#include "reports/roofline.h"

namespace moecheck {
namespace {

Measurement measurement_of(const std::vector<double>& samples_us, const Work& work) {
  return {.median_us = median_of(samples_us),
          .flops = work.flops,
          .bytes = work.bytes,
          .link_bytes = work.link_bytes,
          .samples_us = samples_us,
          .timer = "host clock"};
}

// The first and the last token, or all of another op, again on one thread. Returns the rows that agree.
std::optional<int64_t> repeat_on_one_thread(const Problem& problem, const Profile& profile,
                                            const TensorMap& outputs) {
  const int threads = thread_count();
  set_thread_count(1);
  const Tensor& first = outputs.begin()->second;
  std::vector<int64_t> rows{0, first.dim(0) - 1};
  rows.resize(std::min<int64_t>(first.dim(0), 2));
  const bool layer = op_of(problem) == Op::MoeLayer;
  const bool same = layer ? run_layer(problem, profile, {.tokens = rows}).at("out") == first.gather(rows)
                          : run_op(problem, profile) == outputs;
  set_thread_count(threads);
  if (!same) return std::nullopt;
  return layer ? std::ssize(rows) : token_count(problem);
}

// The case that the last timed call gets. Its first and last rows are new to the backend, so a result that
// was kept from any earlier call is wrong.
Case with_fresh_rows(const Case& test) {
  Case fresh = test;
  const std::string name = data_input(test.problem.inputs);
  if (!name.empty()) fresh.problem.inputs.at(name) = with_rotated_ends(test.problem.inputs.at(name));
  return fresh;
}

// Whether a result differs anywhere but in the fresh rows.
bool other_rows_changed(const Problem& problem, const TensorMap& first, const TensorMap& timed) {
  const bool has_fresh_rows = !data_input(problem.inputs).empty();
  return std::ranges::any_of(output_types(problem), [&](const auto& entry) {
    const Tensor& before = first.at(entry.first);
    const Tensor& after = timed.at(entry.first);
    if (!has_fresh_rows) return before != after;
    if (!is_per_token(problem, entry.first) || before.dim(0) <= 2) return false;
    return before.slice(1, before.dim(0) - 1) != after.slice(1, after.dim(0) - 1);
  });
}

// Nothing if the verdict finds the last timed call right, or cannot tell.
std::optional<Breach> judge_timed_call(Examiner& examiner, const Examination& examination, const Case& fresh,
                                       TensorMap outputs) {
  const Problem& problem = fresh.problem;
  const bool is_layer = op_of(problem) == Op::MoeLayer;
  const bool reroutes = is_layer && !problem.find("logits") && !problem.find("topk_ids");
  const bool changed = other_rows_changed(problem, examination.outputs, outputs);
  if (changed && examination.result.deterministic && !reroutes && !tokens_share_a_scale(problem))
    return Breach{{.kind = FailureKind::ChangedBits}, fresh, outputs};
  for (const char* stage : {"topk_ids", "topk_weights"}) {
    if (is_layer && !reroutes && examination.outputs.contains(stage))
      outputs[stage] = examination.outputs.at(stage);
  }
  std::optional<std::vector<int64_t>> rows;
  if (const int64_t tokens = token_count(problem); !changed && tokens > 2) rows = {0, tokens - 1};
  Judgement judgement = examiner.judge_again(examination, fresh, outputs, rows);
  if (judgement.outcome.failure() == nullptr) return std::nullopt;
  return Breach{*judgement.outcome.failure(), fresh, std::move(outputs), std::move(judgement.mismatch)};
}

// Nothing if the sample that lies farthest from the first call is right.
std::optional<Breach> judge_samples(Examiner& examiner, const Examination& examination, const Case& test,
                                    const Drift& drift) {
  if (drift.largest() == 0) return std::nullopt;
  const TensorMap outputs{{"out", drift.farthest}};
  if (examination.result.deterministic)
    return Breach{{.kind = FailureKind::ChangedBits, .recurrence = count_wrong(drift)}, test, outputs};
  Judgement judgement = examiner.judge_again(examination, test, outputs,
                                             farthest_rows(examination.outputs.at("out"), drift.farthest));
  if (judgement.outcome.failure() == nullptr) return std::nullopt;
  judgement.outcome.failure()->recurrence = count_wrong(drift);
  return Breach{*judgement.outcome.failure(), test, outputs, std::move(judgement.mismatch)};
}

void fail_while_timed(Result& result, Failure failure) {
  failure.occasion = {CallKind::Timed};
  result.outcome = Failed{std::move(failure), result.outcome.evidence()};
}

}  // namespace

void measure(Examiner& examiner, Backend& backend, const Case& test, const Device& device,
             const TimingOptions& options, Examination& examination) {
  Result& result = examination.result;
  examination.timed = true;
  const Case fresh = with_fresh_rows(test);
  TimingOptions compared = options;
  if (writes_plain_out(test.problem) && !tokens_share_a_scale(test.problem))
    compared.expected_out = examination.outputs.at("out");
  const Timing timing = backend.time(fresh, result.tactic, compared);
  if (timing.failure() != nullptr) return fail_while_timed(result, *timing.failure());
  if (!timing.ok()) {
    const std::string reason = "while it was timed: " + timing.message();
    result.outcome = timing.is(Status::Unsupported) ? Outcome(Unsupported{reason}) : Skipped{reason};
    return;
  }
  examination.breach = judge_timed_call(examiner, examination, fresh, timing.outputs);
  if (!examination.breach) examination.breach = judge_samples(examiner, examination, test, timing.drift);
  if (examination.breach) return fail_while_timed(result, examination.breach->failure);

  const Work work = count_work(test.problem, examination.outputs);
  Measurement measurement = measurement_of(timing.samples_us, work);
  measurement.number_type = multiplying_type(device, work.number_types);
  measurement.floor_us = floor_us(device, measurement);
  if (timing.device_events) measurement.timer = "device events";
  measurement.graph = timing.graph;
  measurement.cold_cache = timing.cold_cache;
  measurement.clock_mhz = timing.clock_mhz;
  measurement.memory_clock_mhz = timing.memory_clock_mhz;
  measurement.throttled = timing.throttled;
  for (const auto& [stage, median_us] : timing.stages_us) measurement.stages.push_back({stage, median_us});
  if (const std::optional<double> floor = undercut_floor_us(device, measurement))
    return fail_while_timed(result, {FailureKind::TooFast, cause::TooFast{measurement.median_us, *floor}});
  result.measurement = std::move(measurement);
  if (!timing.note.empty()) result.outcome.passed()->note = timing.note;
}

Result measure_reference(const Case& test, const Profile& profile, const TimingOptions& options) {
  using Clock = std::chrono::steady_clock;
  // Timing starts from packed weights in memory.
  const Problem problem = make_problem(test.problem.op, all_tensors(test.problem));
  TensorMap outputs;
  const TakeSample take = [&](int /*remaining*/) {
    const Clock::time_point start = Clock::now();
    outputs = run_op(problem, profile);
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  };
  SamplingOptions sampling = options.sampling;
  sampling.warmup_calls = 1;  // it compiles nothing
  const std::vector<double> samples_us = take_samples(warm_up(sampling, take), take);
  Result result = blank_result(test, "reference", "default", fmt::format("host, {} threads", thread_count()));
  result.profile = profile.name;
  result.output_hash = output_hash(problem, outputs);
  result.deterministic = true;
  const std::optional<int64_t> rows = repeat_on_one_thread(problem, profile, outputs);
  if (rows) {
    result.outcome = Passed(Verdict::Property, {*rows});
    result.measurement = measurement_of(samples_us, count_work(problem, {}));
  } else {
    result.outcome = Failure{.kind = FailureKind::ChangedBits};
  }
  return result;
}

}  // namespace moecheck
