#include "harness/backend/timed_call.h"

#include <algorithm>
#include <cmath>

#include "harness/median.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// Asking a driver for its clocks takes longer than a small kernel does.
constexpr int kSamplesPerStateReading = 16;
constexpr int kStageSamples = 9;

void require_durations(const Reply& reply, size_t count) {
  const auto is_duration = [](double sample) { return std::isfinite(sample) && sample >= 0; };
  if (reply.samples.size() != count || !std::ranges::all_of(reply.samples, is_duration))
    refuse("its times are missing or negative");
}

void keep_worst_state(const Params& state, Timing& timing) {
  const auto keep_lowest = [&](const char* key, double& lowest) {
    if (const double clock = state.real(key, 0); clock > 0 && (lowest == 0 || clock < lowest)) lowest = clock;
  };
  keep_lowest("clock_mhz", timing.clock_mhz);
  keep_lowest("memory_clock_mhz", timing.memory_clock_mhz);
  timing.throttled = timing.throttled || state.flag("throttled", false);
}

// A stage that is marked twice in one call gets the sum.
std::vector<std::pair<std::string, double>> time_stages(Worker& worker, int calls) {
  std::vector<std::string> stages;
  std::vector<std::vector<double>> samples_us;
  for (int call = 0; call < calls; ++call) {
    const Reply reply = worker.ask({.command = "sample_stages"}, nullptr, worker.timeouts().first_call);
    const std::vector<std::string> marks = reply.fields.list("marks");
    if (!worker.on_any_rank(!marks.empty())) return {};
    require_durations(reply, marks.size());
    for (size_t i = 0; i < marks.size(); ++i) {
      const size_t stage = std::ranges::find(stages, marks[i]) - stages.begin();
      if (stage == stages.size()) {
        stages.push_back(marks[i]);
        samples_us.emplace_back(calls);
      }
      samples_us[stage][call] += reply.samples[i];
    }
  }
  std::vector<std::pair<std::string, double>> medians;
  medians.reserve(stages.size());
  for (size_t i = 0; i < stages.size(); ++i)
    medians.emplace_back(stages[i], std::round(median_of(samples_us[i]) * 1e3) / 1e3);
  return medians;
}

// The first rank says how many samples remain, and the others follow it. Each sample is the slowest rank's.
std::vector<double> sample_ranks(RankLink& rank_link, const SamplingOptions& options,
                                 const TakeSample& take) {
  const auto take_together = [&](int& remaining) {
    remaining = static_cast<int>(rank_link.largest(remaining));
    return rank_link.largest(take(remaining));
  };
  if (rank_link.rank() == 0) {
    const TakeSample lead = [&](int remaining) { return take_together(remaining); };
    return take_samples(warm_up(options, lead), lead);
  }
  for (int remaining = -1; remaining != 0;) take_together(remaining = -1);
  return {};
}

}  // namespace

void sample_call(Worker& worker, const Frame& frame, const Mapping& file, const Params& setup,
                 const TimingOptions& options, Timing& timing) {
  timing.device_events = setup.flag("events");
  timing.graph = setup.flag("graph");
  timing.cold_cache = setup.flag("cold_cache");
  std::vector<std::string> notes;
  if (!timing.device_events) notes.emplace_back("timed by the host's clock around a synchronized call");
  if (options.cold_cache && !timing.cold_cache) notes.emplace_back("the backend cannot flush its caches");
  timing.note = join(notes, "; ");

  // First, so that the checked output comes from a call like the timed ones.
  timing.stages_us = time_stages(worker, kStageSamples);
  double timeout = 2 * worker.timeouts().first_call;  // the first sample also captures the graph
  int64_t calls = 1;
  const TakeSample take = [&](int remaining) {
    const bool read_state = remaining >= 0 && remaining % kSamplesPerStateReading == 0;
    Request request{.command = "sample", .options = {{"last", remaining == 0}, {"read_state", read_state}}};
    request.options.merge(frame.rotate_first_row(file, remaining == 0 ? 0 : ++calls));
    const Reply reply = worker.ask(request, nullptr, std::exchange(timeout, worker.timeouts().call));
    require_durations(reply, 1);
    keep_worst_state(reply.fields, timing);
    return reply.samples.front();
  };
  timing.samples_us = worker.rank_link() != nullptr
                          ? sample_ranks(*worker.rank_link(), options.sampling, take)
                          : take_samples(warm_up(options.sampling, take), take);
}

}  // namespace moecheck
