#include <algorithm>
#include <array>

#include "kernels/probes.h"
#include "services.h"

namespace hip_backend {
namespace {

class Stopwatch {
 public:
  // Of work that is queued on the default stream.
  template <class Work>
  double seconds(const Work& work) const {
    check(hipEventRecord(start_.get(), nullptr));
    work();
    check(hipEventRecord(stop_.get(), nullptr));
    return seconds_between(start_.get(), stop_.get());
  }

  template <class Work>
  double median_seconds(const Work& work) const {
    std::array<double, 9> samples{};
    for (double& sample : samples) {
      // The first run keeps the device busy while the timed one is launched.
      work();
      sample = seconds(work);
    }
    std::ranges::sort(samples);
    return samples[samples.size() / 2];
  }

 private:
  using Event = std::shared_ptr<std::remove_pointer_t<hipEvent_t>>;

  static Event make_event() {
    hipEvent_t event = nullptr;
    check(hipEventCreate(&event));
    return {event, hipEventDestroy};
  }

  Event start_ = make_event();
  Event stop_ = make_event();
};

void put_rate(const moecheck_reply* reply, const std::string& key, double rate, const std::string& method) {
  moecheck_put_real(reply, key.c_str(), rate);
  moecheck_put_text(reply, (key + ".source").c_str(), ("measured: " + method).c_str());
}

double instruction_rate(RepeatInstruction loop, hipStream_t stream) {
  constexpr double kLeastSeconds = 2e-3;
  constexpr int kMostRounds = 1 << 20;
  const Stopwatch stopwatch;
  double operations = 0;
  const auto work = [&] { operations = launch(loop, stream); };
  work();
  while (stopwatch.seconds(work) < kLeastSeconds && loop.rounds < kMostRounds) loop.rounds *= 2;
  const double seconds = stopwatch.median_seconds(work);
  return operations / seconds;
}

}  // namespace

void put_ceilings(const Device& device, const moecheck_reply* reply) {
  hipStream_t stream = nullptr;
  const size_t bytes = 16 * device.cache_bytes();
  const DeviceMemory memory(bytes);
  const ReadMemory read{memory.get<Words<4>>(), static_cast<int64_t>(bytes / sizeof(Words<4>))};
  launch(FillNoise{read.memory, read.count}, stream);
  put_rate(reply, "bandwidth",
           static_cast<double>(bytes) / Stopwatch().median_seconds([&] { launch(read, stream); }),
           "a kernel that reads " + std::to_string(bytes >> 20) + " MiB");

  constexpr int kBlocksForEachUnit = 4;
  const Target target = device.matrix_cores().value_or(Target::Gfx950);
  const Element fp8 = target == Target::Gfx942 ? Element::E4m3Fnuz : Element::E4m3;
  for (const auto& [key, element] :
       {std::pair("peak.bf16", Element::Bf16), std::pair("peak.fp16", Element::Fp16),
        std::pair("peak.fp8", fp8), std::pair("peak.int8", Element::Int8),
        std::pair("peak.fp4", Element::E2m1)}) {
    if (element == Element::E2m1 && device.matrix_cores() != Target::Gfx950) continue;
    const RepeatInstruction loop{target, element, kBlocksForEachUnit * device.compute_units(), 1,
                                 read.memory};
    put_rate(
        reply, key, instruction_rate(loop, stream),
        kHasMatrixCores ? "an MFMA loop on random data in registers" : "a loop of the lane-wise instruction");
    if (!kHasMatrixCores) moecheck_put_bool(reply, (std::string(key) + ".lower_bound").c_str(), 1);
  }
}

}  // namespace hip_backend
