#include "harness/backend/sampler.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <exception>
#include <stdexcept>
#include <string>

namespace moecheck {
namespace {

class SampleCollector : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type == Run::RT_Iteration)
        samples_us_.push_back(std::round(run.GetAdjustedRealTime()) / 1e3);
    }
  }
  const std::vector<double>& samples_us() const { return samples_us_; }

 private:
  std::vector<double> samples_us_;
};

// The library reads BENCHMARK_* from the environment, which is meant for the user's own benchmarks.
void override_benchmark_flags() {
  static std::array<std::string, 5> words{"moecheck", "--benchmark_list_tests=false",
                                          "--benchmark_out=", "--benchmark_min_warmup_time=0",
                                          "--benchmark_perf_counters="};
  std::array<char*, words.size()> arguments{};
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  int count = arguments.size();
  benchmark::Initialize(&count, arguments.data());
}

}  // namespace

int warm_up(const SamplingOptions& options, const TakeSample& take) {
  using Clock = std::chrono::steady_clock;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  // The first call may compile or capture, so the quickest one says what a sample costs.
  double quickest = HUGE_VAL;
  for (int i = 0; i < std::max(options.warmup_calls, 1); ++i) {
    const Clock::time_point start = Clock::now();
    take(-1);
    quickest = std::min(quickest, seconds_since(start));
    if (i > 0 && quickest > options.budget_seconds) break;
  }
  const double fewest = std::max(options.min_samples, 1);
  const double most = std::max<double>(options.max_samples, fewest);
  return static_cast<int>(std::clamp(options.budget_seconds / std::max(quickest, 1e-9), fewest, most));
}

std::vector<double> take_samples(int count, const TakeSample& take) {
  override_benchmark_flags();
  int remaining = count;
  std::exception_ptr failure;  // must not unwind through the library
  const auto repetition = [&](benchmark::State& state) {
    while (state.KeepRunning()) {
      try {
        if (!failure) state.SetIterationTime(take(--remaining) / 1e6);
      } catch (...) {
        failure = std::current_exception();
      }
    }
  };
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns it
  benchmark::RegisterBenchmark("call", repetition)
      ->UseManualTime()
      ->Unit(benchmark::kNanosecond)
      ->Iterations(1)
      ->Repetitions(count)
      ->ReportAggregatesOnly(false);
  SampleCollector collector;
  benchmark::RunSpecifiedBenchmarks(&collector, "^call/");
  benchmark::ClearRegisteredBenchmarks();
  if (failure) std::rethrow_exception(failure);
  if (std::ssize(collector.samples_us()) != count) throw std::logic_error("Google Benchmark lost samples");
  return collector.samples_us();
}

}  // namespace moecheck
