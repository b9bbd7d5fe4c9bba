#include "harness/check/measure.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "harness/check/work.h"
#include "harness/median.h"
#include "reference/core/parallel.h"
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
  return layer ? std::ssize(rows) : first.dim(0);
}

}  // namespace

void measure(Examiner& examiner, Backend& backend, const Case& test, const Device& device,
             const TimingOptions& options, Examination& examination) {
  Result& result = examination.result;
  examination.timed = true;
  const Timing timing = backend.time(test, result.tactic, options);
  if (!timing.ok() || timing.samples_us.empty()) {
    result.status = timing.ok() ? Status::Crash : timing.status;
    result.verdict = result.status == Status::Fail ? std::optional(Verdict::Property) : std::nullopt;
    result.message = "while it was timed: " + (timing.ok() ? "there were no samples" : timing.message);
    return;
  }
  if (output_hash(test.problem, timing.outputs) != result.output_hash) {
    examination.judgement =
        result.deterministic ? Judgement{.status = Status::Fail,
                                         .verdict = Verdict::Property,
                                         .message = "its bits changed, though it claims to be deterministic"}
                             : examiner.judge_again(examination, test, timing.outputs);
    if (examination.judgement.status != Status::Pass) {
      examination.judgement.message = "while it was timed: " + examination.judgement.message;
      record_judgement(result, examination.judgement);
      return;
    }
  }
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
  result.measurement = std::move(measurement);
  if (!timing.note.empty()) result.message = timing.note;
}

Result measure_reference(const Case& test, const Profile& profile, const TimingOptions& options) {
  using Clock = std::chrono::steady_clock;
  // Timing starts from packed weights in memory.
  const Problem problem = make_problem(test.problem.params, all_tensors(test.problem));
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
  result.verdict = Verdict::Property;
  const std::optional<int64_t> rows = repeat_on_one_thread(problem, profile, outputs);
  result.status = rows ? Status::Pass : Status::Fail;
  result.rows_checked = rows.value_or(0);
  if (rows) {
    result.measurement = measurement_of(samples_us, count_work(problem, {}));
  } else {
    result.message = "the reference gave other bits on one thread";
  }
  return result;
}

}  // namespace moecheck
