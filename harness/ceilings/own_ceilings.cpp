#include "harness/ceilings/own_ceilings.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "harness/backend/limits.h"
#include "harness/bench/work.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kFirstSize = 256;
constexpr double kLongEnoughMicroseconds = 5000;
// The longest that one size may take by the host's clock, with its data. The next may take eight times as
// long.
constexpr std::chrono::seconds kLongestStep{3};
constexpr SamplingOptions kFewSamples{.warmup_calls = 1, .min_samples = 3, .budget_seconds = 0.02};

// A family of calls that grow with `size`, which stands for each {0} in the keys of their line.
struct GrowingCall {
  std::string_view name;
  std::string_view keys;
  int64_t largest = 0;  // on an accelerator
};

constexpr GrowingCall kMatmul{"gemm", "op=gemm tokens={0} hidden={0} intermediate={0}", 8192};
constexpr GrowingCall kWideLayer{"layer", "experts=2 top_k=2 tokens={0} hidden={0} intermediate={0}", 8192};
// The ABI's `copy` crosses the bus. These two move the weights within the device's memory.
constexpr GrowingCall kCopy{"copy (the layout op)", "op=layout experts=4 hidden={0} intermediate={0}", 4096};
constexpr GrowingCall kThinLayer{"layer of one token",
                                 "experts=8 top_k=8 tokens=1 hidden={0} intermediate={0}", 4096};

struct Attained {
  std::string number_type;
  Ceiling peak;       // the best of all sizes
  Ceiling bandwidth;  // at the largest size, which the caches help least
};

// Only the first size is checked. A call that skips work at a later one can only lower the floors.
std::optional<Attained> attain(Run& run, BackendUnderTest& tested, const std::string& scheme,
                               const GrowingCall& call) {
  const BackendDescription& backend = tested.backend->description();
  const std::string& tactic = tested.tactics.front();
  const int64_t largest = backend.device.host ? call.largest / 4 : call.largest;
  std::optional<Attained> best;
  for (int64_t size = kFirstSize; size <= largest; size *= 2) {
    Case test;
    try {
      const CaseLine line = parse_case_line(scheme + " " + fmt::format(fmt::runtime(call.keys), size));
      test = generate(round_up_sizes(line, multiples_of(backend)));
    } catch (const InputError&) {
      break;  // the scheme has no such case
    }
    if (!best) {
      const Examination first = run.examiner().examine(*tested.backend, test, tactic, Properties::None);
      if (first.result.status() != Status::Pass || first.refused) break;
    }
    const auto start = std::chrono::steady_clock::now();
    const Timing timing = tested.backend->time(test, tactic, {.sampling = kFewSamples});
    if (!timing.ok() || timing.samples_us.empty()) break;
    const double microseconds = std::ranges::min(timing.samples_us);
    if (microseconds <= 0) break;
    const Work work = count_work(test.problem, timing.outputs);
    const std::string source = fmt::format("{}'s own {} in {} at size {}; the device may do better",
                                           backend.name, call.name, scheme, size);
    if (!best) best = Attained{.number_type = work.number_types.front()};
    if (const double rate = 1e6 * work.flops / microseconds; rate > best->peak.value)
      best->peak = {.value = rate, .source = source, .attained = true};
    best->bandwidth = {.value = 1e6 * work.bytes / microseconds, .source = source, .attained = true};
    // The first size may include a compilation.
    const bool slow = size > kFirstSize && std::chrono::steady_clock::now() - start > kLongestStep;
    if (slow || microseconds > kLongEnoughMicroseconds) break;
  }
  return best;
}

std::set<std::string> schemes_in(const std::vector<Job>& jobs) {
  std::set<std::string> names;
  for (const Job& job : jobs) {
    const SelectedCase& selected = job.selected;
    if (!selected.line && !scheme_of(selected.loaded->problem)) continue;
    const Scheme scheme = selected.line ? selected.line->scheme : scheme_of(selected.loaded->problem).value();
    names.insert(scheme_label(scheme));
  }
  return names;
}

}  // namespace

Device own_ceilings(Run& run, BackendUnderTest& tested) {
  Device device;
  for (const std::string& scheme : schemes_in(run.jobs())) {
    std::optional<Attained> product = attain(run, tested, scheme, kMatmul);
    if (!product) product = attain(run, tested, scheme, kWideLayer);
    if (!product) continue;
    Ceiling& peak = device.peaks[product->number_type];
    if (product->peak.value > peak.value) peak = product->peak;
    for (const GrowingCall& call : {kCopy, kThinLayer}) {
      const std::optional<Attained> moved = attain(run, tested, scheme, call);
      if (moved && (!device.bandwidth || moved->bandwidth.value > device.bandwidth->value))
        device.bandwidth = moved->bandwidth;
    }
  }
  return device;
}

}  // namespace moecheck
