#include "harness/backend/worker/timing.h"

#include <algorithm>
#include <chrono>

namespace moecheck {
namespace {

constexpr size_t kMostMarks = 4096;
constexpr size_t kLongestStageName = 64;

// Notes moments in the device's work: by events, else by the host's clock once the device is idle.
class Stopwatch {
 public:
  Stopwatch(const PluginDevice& device, std::vector<DeviceHandle>& events)
      : device_(&device), events_(&events) {}

  void note() {
    if (device_->has_events()) {
      if (count_ == events_->size()) events_->push_back(device_->create_event());
      device_->record((*events_)[count_]);
    } else {
      device_->synchronize();
      moments_.push_back(Clock::now());
    }
    ++count_;
  }

  // From each moment to the next.
  std::vector<double> microseconds() const {
    device_->synchronize();
    std::vector<double> laps;
    for (size_t i = 1; i < count_; ++i) {
      laps.push_back(device_->has_events()
                         ? device_->elapsed_us((*events_)[i - 1], (*events_)[i])
                         : std::chrono::duration<double, std::micro>(moments_[i] - moments_[i - 1]).count());
    }
    return laps;
  }

 private:
  using Clock = std::chrono::steady_clock;

  const PluginDevice* device_;
  std::vector<DeviceHandle>* events_;
  std::vector<Clock::time_point> moments_;
  size_t count_ = 0;
};

// The names travel as a list with commas.
std::string stage_name(const char* text) {
  std::string name(std::string_view(text != nullptr ? text : "").substr(0, kLongestStageName));
  std::ranges::replace(name, ',', '+');
  return name.find_first_not_of(' ') == std::string::npos ? "unnamed" : name;
}

}  // namespace

TimedCall::TimedCall(const Plugin& plugin, std::shared_ptr<const WeightSet> weights, const Request& request,
                     const Descriptor& file)
    : device_(&plugin.device()),
      options_(request.options),
      graph_(options_.flag("graph") && device_->has_graphs()),
      cold_cache_(options_.flag("cold_cache") && device_->can_flush()),
      frame_(file, Mapping::Access::Shared),
      call_(plugin, std::move(weights), request, frame_) {
  // Each sample has a first row of its own, and the case that is timed has another last one.
  if (options_.flag("compare")) watch_.emplace(*device_, call_.out(), frame_, 1);
}

Params TimedCall::setup() const {
  return {{"events", device_->has_events()}, {"graph", graph_}, {"cold_cache", cold_cache_}};
}

Reply TimedCall::sample(const Params& options) {
  if (graph_ && !call_.is_captured()) call_.capture();
  if (options.flag("last")) call_.poison(options_.integer("poison"));
  call_.load_input_part(frame_, options.text("fresh", ""), options.integer("fresh_offset", 0),
                        options.integer("fresh_bytes", 0));
  prepare_sample();
  Stopwatch stopwatch(*device_, events_);
  stopwatch.note();
  call_.launch();
  stopwatch.note();
  Reply reply{.samples = stopwatch.microseconds()};
  if (options.flag("read_state")) reply.fields = device_->read_state();
  if (watch_) watch_->note();
  return reply;
}

Reply TimedCall::sample_stages() {
  prepare_sample();
  Stopwatch stopwatch(*device_, events_);
  std::vector<std::string> marks;
  stopwatch.note();
  call_.launch_marked([&](const char* stage) {
    if (marks.size() == kMostMarks) return;
    stopwatch.note();
    marks.push_back(stage_name(stage));
  });
  return {.fields = {{"marks", join(marks)}}, .samples = stopwatch.microseconds()};
}

Params TimedCall::finish() const { return call_.finish(frame_, options_.flag("check_weights")); }

void TimedCall::prepare_sample() const {
  if (options_.flag("in_place")) call_.load_inputs(frame_);
  start_line_.wait();
  if (cold_cache_) device_->flush_cache();
}

}  // namespace moecheck
