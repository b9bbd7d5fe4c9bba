// What the device can do at most.
#include "../plumbing/ceilings.h"

#include "device.h"
#include "kernels/probes.h"

namespace hip_backend {
namespace {

double instruction_rate(RepeatInstruction loop) {
  constexpr double kLeastSeconds = 2e-3;
  constexpr int kMostRounds = 1 << 20;
  double operations = 0;
  const auto work = [&] { operations = launch(loop, hipStream_t{}); };
  while (plumbing::burst_seconds(work, 1) < kLeastSeconds && loop.rounds < kMostRounds) loop.rounds *= 2;
  const double seconds = plumbing::median_seconds(work);
  return operations / seconds;
}

}  // namespace

void Device::put_ceilings(const moecheck_reply* reply) const {
  hipStream_t stream = nullptr;
  const size_t bytes = 16 * cache_bytes();
  const DeviceMemory memory = allocate_device_memory(bytes);
  const ReadMemory read{static_cast<Words<4>*>(memory.get()), static_cast<int64_t>(bytes / sizeof(Words<4>))};
  launch(FillNoise{read.memory, read.count}, stream);
  plumbing::put_ceiling(reply, "bandwidth",
                        static_cast<double>(bytes) / plumbing::median_seconds([&] { launch(read, stream); }),
                        "measured: a kernel that reads " + std::to_string(bytes >> 20) + " MiB");

  constexpr int kBlocksForEachUnit = 4;
  const Target target = matrix_cores_.value_or(Target::Gfx950);
  const Element fp8 = target == Target::Gfx942 ? Element::E4m3Fnuz : Element::E4m3;
  for (const auto& [key, element] :
       {std::pair("peak.bf16", Element::Bf16), std::pair("peak.fp16", Element::Fp16),
        std::pair("peak.fp8", fp8), std::pair("peak.int8", Element::Int8),
        std::pair("peak.fp4", Element::E2m1)}) {
    if (element == Element::E2m1 && matrix_cores_ != Target::Gfx950) continue;
    const RepeatInstruction loop{target, element, kBlocksForEachUnit * properties().multiProcessorCount, 1,
                                 read.memory};
    plumbing::put_ceiling(reply, key, instruction_rate(loop),
                          kHasMatrixCores ? "measured: an MFMA loop on random data in registers"
                                          : "measured: a loop of the lane-wise instruction",
                          !kHasMatrixCores);
  }
}

}  // namespace hip_backend
