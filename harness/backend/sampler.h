// The timing loop, which Google Benchmark drives. What a sample is, the caller says.
#pragma once

#include <functional>
#include <vector>

namespace moecheck {

struct SamplingOptions {
  int warmup_calls = 3;
  int min_samples = 5;
  int max_samples = 100;
  double budget_seconds = 1;  // no more than min_samples are taken if they would last longer
};

// Makes one call and returns its microseconds. `remaining` calls follow it; it is -1 during warm-up.
using TakeSample = std::function<double(int remaining)>;

// Warms up, and returns how many samples the budget has room for.
int warm_up(const SamplingOptions& options, const TakeSample& take);
// Rounded to nanoseconds. What `take` throws passes through. One thread at a time may be in here.
std::vector<double> take_samples(int count, const TakeSample& take);

}  // namespace moecheck
