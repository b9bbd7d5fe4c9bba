#include "device.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>

#include "../sensors/amdgpu.h"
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

// Such as 0000:c1:00.0, or empty.
std::string pci_address_of(int index) {
  std::array<char, 32> bus{};
  if (hipDeviceGetPCIBusId(bus.data(), bus.size(), index) != hipSuccess) {
    static_cast<void>(hipGetLastError());
    return "";
  }
  for (char& letter : bus) letter = static_cast<char>(std::tolower(letter));
  return bus.data();
}

std::string driver_folder(const std::string& pci_address) { return "/sys/bus/pci/devices/" + pci_address; }

// Such as 0x74a1, or empty. Some devices report a name that does not tell their model.
std::string pci_device_id(const std::string& pci_address) {
  std::string id;
  std::ifstream(driver_folder(pci_address) + "/device") >> id;
  return id;
}

template <class T>
DeviceMemory upload(const std::vector<T>& values) {
  if (values.empty()) return {};
  DeviceMemory memory(values.size() * sizeof(T));
  check(hipMemcpy(memory.get<T>(), values.data(), values.size() * sizeof(T), hipMemcpyHostToDevice));
  // The copy may still be under way, and the streams that will read it do not wait for this one.
  check(hipDeviceSynchronize());
  return memory;
}

}  // namespace

DeviceMemory::DeviceMemory(size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(hipMalloc(&memory, bytes));
  memory_.reset(memory);
}

Device::Device(int index) {
  int count = 0;
  const hipError_t error = hipGetDeviceCount(&count);
  require(error == hipSuccess && count > 0, std::string("HIP finds no device: ") + hipGetErrorString(error));
  require(index >= 0 && index < count,
          "there is no HIP device " + std::to_string(index) + "; this machine has " + std::to_string(count));
  check(hipSetDevice(index));
  check(hipGetDeviceProperties(&properties_, index));
  arch_ = architecture_of(properties_);
  pci_address_ = pci_address_of(index);
  if (!kHasMatrixCores) return;
  require(std::string("," HIP_TARGETS ",").find("," + arch_ + ",") != std::string::npos,
          "the device is a " + arch_ + ", and this build has kernels for " HIP_TARGETS);
  matrix_cores_ = arch_ == "gfx950" ? Target::Gfx950 : Target::Gfx942;
}

void Device::describe(const moecheck_reply* reply) const {
  int driver = 0;
  check(hipDriverGetVersion(&driver));
  moecheck_put_text(reply, "device", properties_.name[0] != '\0' ? properties_.name : arch_.c_str());
  moecheck_put_text(reply, "arch", arch_.c_str());
  moecheck_put_text(reply, "driver", ("HIP driver " + std::to_string(driver)).c_str());
  moecheck_put_int(reply, "compute_units", compute_units());
  moecheck_put_int(reply, "memory_bytes", static_cast<int64_t>(properties_.totalGlobalMem));
  if (const std::string id = kHasMatrixCores ? pci_device_id(pci_address_) : ""; !id.empty())
    moecheck_put_text(reply, "pci_id", id.c_str());
}

size_t Device::cache_bytes() const {
  // HIP does not report the Infinity Cache behind L2.
  constexpr size_t kInfinityCache = size_t{256} << 20;
  return std::max<size_t>(properties_.l2CacheSize, kHasMatrixCores ? kInfinityCache : 0);
}

Activation Device::activation(const ActivationFormula& formula) {
  auto found = tables_.find(formula);
  if (found == tables_.end())
    found = tables_.emplace(formula, Tables{upload(formula.gate_table()), upload(formula.up_table())}).first;
  return {found->second.gate.get<uint16_t>(), found->second.up.get<float>(), formula.limit, formula.beta,
          formula.gated};
}

sensors::GpuState Device::state() {
  if (kHasMatrixCores) return sensors::read_amdgpu(driver_folder(pci_address_));
  if (!nvml_) nvml_.emplace(pci_address_);
  return nvml_->read();
}

// By reading, so that the timed work has no dirty lines to write back.
void Device::flush_cache(hipStream_t stream) {
  const auto count = static_cast<int64_t>(8 * cache_bytes() / sizeof(Words<4>));
  if (flush_memory_.get<void>() == nullptr) {
    flush_memory_ = DeviceMemory(count * sizeof(Words<4>));
    launch(FillNoise{flush_memory_.get<Words<4>>(), count}, stream);
  }
  launch(ReadMemory{flush_memory_.get<Words<4>>(), count}, stream);
}

}  // namespace hip_backend
