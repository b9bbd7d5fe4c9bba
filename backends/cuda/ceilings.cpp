// What the device can do at most.
#include "../plumbing/ceilings.h"

#include "gpu.h"
#include "kernels/measure.h"
#include "library_product.h"

namespace cuda_backend {
namespace {

using plumbing::median_seconds;
using plumbing::put_ceiling;

constexpr size_t kFirstLibraryForBlackwell = 120800;

void put_bandwidth(const Gpu& gpu, const moecheck_reply* reply) {
  constexpr size_t kBytes = size_t{1} << 31;
  const DeviceMemory memory = allocate_device_memory(kBytes);
  launch(FillRandom{memory.get(), kBytes}, gpu.stream(nullptr));
  const double seconds = median_seconds([&] { launch(ReadAll{memory.get(), kBytes}, gpu.stream(nullptr)); });
  put_ceiling(reply, "bandwidth", kBytes / seconds, "measured: a kernel that reads 2 GiB");
}

void put_peak(const Gpu& gpu, MmaInput type, const std::string& key, const moecheck_reply* reply) {
  constexpr int kSize = 8192;
  constexpr size_t kElements = size_t{kSize} * kSize;
  const size_t element_bytes = type == MmaInput::Bf16 || type == MmaInput::Fp16 ? 2 : 1;
  const DeviceMemory operands = allocate_device_memory(2 * kElements * element_bytes);
  const DeviceMemory result = allocate_device_memory(kElements * 4);
  auto* a = static_cast<uint8_t*>(operands.get());
  launch(FillRandom{a, 2 * kElements * element_bytes, type}, gpu.stream(nullptr));

  if (const auto product = library_product(type, kSize, a, a + kElements * element_bytes, result.get())) {
    const double rate = 2.0 * kSize * kElements / median_seconds(product);
    const bool blackwell = gpu.properties().major >= 10;
    const bool too_old = blackwell && library_version() < kFirstLibraryForBlackwell;
    put_ceiling(reply, key, rate,
                too_old ? "measured: a cuBLASLt that is older than this GPU's instructions"
                        : "measured: cuBLASLt, 8192^3, random data",
                too_old);
    // Without it, FP8's rate would stand as the peak of FP4, which these GPUs multiply faster.
    if (blackwell && type == MmaInput::E4m3) put_ceiling(reply, "peak.fp4", rate, "measured in FP8", true);
  } else if (gpu.is_hopper()) {
    const MultiplyInPlace loop{a, type, 1000};
    const double products = 1.0 * MultiplyInPlace::kWeightRows * MultiplyInPlace::kTokens * loop.steps * 128 /
                            static_cast<double>(element_bytes) * gpu.properties().multiProcessorCount;
    put_ceiling(reply, key, 2 * products / median_seconds([&] { launch(loop, gpu.stream(nullptr)); }),
                "measured: a wgmma loop on random data in shared memory, as cuBLASLt was not found");
  }
}

}  // namespace

void Gpu::put_ceilings(const moecheck_reply* reply) const {
  put_bandwidth(*this, reply);
  put_peak(*this, MmaInput::Bf16, "peak.bf16", reply);
  put_peak(*this, MmaInput::Fp16, "peak.fp16", reply);
  put_peak(*this, MmaInput::E4m3, "peak.fp8", reply);
  put_peak(*this, MmaInput::Int8, "peak.int8", reply);
}

}  // namespace cuda_backend
