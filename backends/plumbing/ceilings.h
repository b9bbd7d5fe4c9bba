// Timing work on the default stream, and reporting the rate that it reached.
#pragma once

#include <moecheck/backend.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "errors.h"

namespace plumbing {

// Waits for `stop`.
inline double seconds_between(GPU(Event_t) start, GPU(Event_t) stop) {
  float milliseconds = 0;
  check(GPU(EventSynchronize)(stop));
  check(GPU(EventElapsedTime)(&milliseconds, start, stop));
  return 1e-3 * milliseconds;
}

// The median of runs that follow each other. One more keeps the device busy while the first is launched.
inline double burst_seconds(const std::function<void()>& work, size_t runs) {
  std::vector<std::shared_ptr<std::remove_pointer_t<GPU(Event_t)>>> events;
  for (size_t i = 0; i <= runs; ++i) {
    work();
    GPU(Event_t) event = nullptr;
    check(GPU(EventCreate)(&event));
    events.emplace_back(event, GPU(EventDestroy));
    check(GPU(EventRecord)(event, nullptr));
  }
  std::vector<double> seconds(runs);
  for (size_t i = 0; i < runs; ++i) seconds[i] = seconds_between(events[i].get(), events[i + 1].get());
  std::ranges::sort(seconds);
  return seconds[runs / 2];
}

// A short burst after a pause, as a layer is timed: a device that has multiplied for long lowers its clock.
inline double median_seconds(const std::function<void()>& work) {
  work();
  check(GPU(DeviceSynchronize)());
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  return burst_seconds(work, 11);
}

inline void put_ceiling(const moecheck_reply* reply, const std::string& key, double rate,
                        const std::string& source, bool lower_bound = false) {
  if (lower_bound) moecheck_put_bool(reply, (key + ".lower_bound").c_str(), 1);
  moecheck_put_real(reply, key.c_str(), rate);
  moecheck_put_text(reply, (key + ".source").c_str(), source.c_str());
}

}  // namespace plumbing
