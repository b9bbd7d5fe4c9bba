#include "harness/worker/plugin/timing.h"

#include <algorithm>
#include <chrono>

namespace moecheck {
namespace {

using Clock = std::chrono::steady_clock;

// Asking a driver for its clocks takes longer than a small kernel does.
constexpr int64_t kSamplesPerStateReading = 16;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Stopwatch {
 public:
  explicit Stopwatch(const PluginDevice& device) : device_(&device) {
    if (!device.has_events()) return;
    start_ = device.create_event();
    stop_ = device.create_event();
  }

  double microseconds_of(const Call& call) const {
    if (!device_->has_events()) {
      device_->synchronize();
      const Clock::time_point start = Clock::now();
      call.launch();
      device_->synchronize();
      return 1e6 * seconds_since(start);
    }
    device_->record(start_);
    call.launch();
    device_->record(stop_);
    device_->synchronize();
    return device_->elapsed_us(start_, stop_);
  }

 private:
  const PluginDevice* device_;
  DeviceHandle start_;
  DeviceHandle stop_;
};

void keep_worst_state(const Params& state, Params& worst) {
  for (const char* key : {"clock_mhz", "memory_clock_mhz"}) {
    if (state.has(key)) worst.set(key, std::min(state.real(key), worst.real(key, state.real(key))));
  }
  if (state.flag("throttled", false)) worst.set("throttled", true);
}

}  // namespace

Reply time_call(const PluginDevice& device, Call& call, const Params& options, const Mapping& frame) {
  const bool graph = options.flag("graph") && device.has_graphs();
  const bool cold_cache = options.flag("cold_cache") && device.can_flush();
  const bool in_place = options.flag("in_place");
  if (graph) call.capture();

  const Stopwatch stopwatch(device);
  const auto sample = [&] {
    if (in_place) call.load_inputs(frame);
    if (cold_cache) device.flush_cache();
    return stopwatch.microseconds_of(call);
  };
  const Clock::time_point start = Clock::now();
  const auto in_budget = [&] { return seconds_since(start) < options.real("budget_seconds"); };
  for (int64_t i = 0; i < options.integer("warmup_calls") && (i == 0 || in_budget()); ++i) sample();

  Reply reply{.fields = {{"events", device.has_events()}, {"graph", graph}, {"cold_cache", cold_cache}}};
  for (int64_t count = 1;; ++count) {
    const bool last =
        count >= options.integer("max_samples") || (count >= options.integer("min_samples") && !in_budget());
    if (last) call.poison(options.integer("poison"));
    reply.samples.push_back(sample());
    if (last || count % kSamplesPerStateReading == 1) keep_worst_state(device.read_state(), reply.fields);
    if (last) break;
  }
  reply.fields.merge(call.finish(frame, options.flag("check_weights")));
  return reply;
}

}  // namespace moecheck
