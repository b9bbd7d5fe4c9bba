#include "device.h"

#include <algorithm>
#include <fstream>

#include "kernels/probes.h"

namespace hip_backend {
namespace {

// Without features, such as ":sramecc+:xnack-".
std::string architecture_of(const hipDeviceProp_t& properties) {
#ifdef __HIP_PLATFORM_NVIDIA__
  return "sm_" + std::to_string(properties.major * 10 + properties.minor);
#else
  const std::string name = properties.gcnArchName;
  return name.substr(0, name.find(':'));
#endif
}

// Such as 0x74a1, or empty. Some devices report a name that does not tell their model.
std::string pci_device_id(const std::string& driver_folder) {
  std::string id;
  std::ifstream(driver_folder + "/device") >> id;
  return id;
}

}  // namespace

Device::Device(int index) : BasicDevice(index), arch_(architecture_of(properties())) {
  if (!kHasMatrixCores) return;
  require(std::string("," HIP_TARGETS ",").find("," + arch_ + ",") != std::string::npos,
          "the device is a " + arch_ + ", and this build has kernels for " HIP_TARGETS);
  matrix_cores_ = arch_ == "gfx950" ? Target::Gfx950 : Target::Gfx942;
}

void Device::describe(const moecheck_reply* reply) const {
  int driver = 0;
  check(hipDriverGetVersion(&driver));
  put_identity(arch_, "HIP driver " + std::to_string(driver), reply);
  if (const std::string id = kHasMatrixCores ? pci_device_id(driver_folder()) : ""; !id.empty())
    moecheck_put_text(reply, "pci_id", id.c_str());
}

size_t Device::cache_bytes() const {
  // HIP does not report the Infinity Cache behind L2.
  constexpr size_t kInfinityCache = size_t{256} << 20;
  return std::max<size_t>(properties().l2CacheSize, kHasMatrixCores ? kInfinityCache : 0);
}

Activation Device::activation(const ActivationFormula& formula) {
  auto found = tables_.find(formula);
  if (found == tables_.end())
    found = tables_
                .emplace(formula,
                         Tables{plumbing::upload(formula.gate_table()), plumbing::upload(formula.up_table())})
                .first;
  return {static_cast<const uint16_t*>(found->second.gate.get()),
          static_cast<const float*>(found->second.up.get()), formula.limit, formula.beta, formula.gated};
}

// By reading, so that the timed work has no dirty lines to write back.
void Device::flush_cache(hipStream_t stream) {
  const auto count = static_cast<int64_t>(8 * cache_bytes() / sizeof(Words<4>));
  if (!flush_memory_) {
    flush_memory_ = allocate_device_memory(count * sizeof(Words<4>));
    launch(FillNoise{static_cast<Words<4>*>(flush_memory_.get()), count}, stream);
  }
  launch(ReadMemory{static_cast<Words<4>*>(flush_memory_.get()), count}, stream);
}

}  // namespace hip_backend
