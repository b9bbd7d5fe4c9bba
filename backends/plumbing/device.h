// An open device, and owned memory on it.
#pragma once

#include <moecheck/backend.h>

#include <array>
#include <cctype>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "amdgpu.h"
#include "errors.h"
#include "nvml.h"

namespace plumbing {

struct FreeDeviceMemory {
  void operator()(void* memory) const { static_cast<void>(GPU(Free)(memory)); }
};
using DeviceMemory = std::unique_ptr<void, FreeDeviceMemory>;

inline DeviceMemory allocate_device_memory(size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) check(GPU(Malloc)(&memory, bytes));
  return DeviceMemory(memory);
}

// Waits for the device, so it cannot be captured in a graph.
template <class T>
DeviceMemory upload(const std::vector<T>& values) {
  if (values.empty()) return nullptr;
  DeviceMemory memory = allocate_device_memory(values.size() * sizeof(T));
  check(GPU(Memcpy)(memory.get(), values.data(), values.size() * sizeof(T), GPU(MemcpyHostToDevice)));
  // The copy may still be under way, and the streams that will read it do not wait for this one.
  check(GPU(DeviceSynchronize)());
  return memory;
}

template <class Properties, bool kAmd = false>
class BasicDevice {
 public:
  const Properties& properties() const { return properties_; }

  GpuState state() {
    if (kAmd) return read_amdgpu(driver_folder());
    if (!nvml_) nvml_.emplace(pci_address_);
    return nvml_->read();
  }

  std::string last_error;

 protected:
  // Throws Unsupported if the machine has no such device.
  explicit BasicDevice(int index) {
    int count = 0;
    const auto error = GPU(GetDeviceCount)(&count);
    require(error == GPU(Success), std::string("no " GPU_RUNTIME " device: ") + GPU(GetErrorString)(error));
    require(index >= 0 && index < count, "no " GPU_RUNTIME " device " + std::to_string(index) +
                                             ": this machine has " + std::to_string(count));
    check(GPU(SetDevice)(index));
    check(GPU(GetDeviceProperties)(&properties_, index));
    std::array<char, 32> bus{};
    if (GPU(DeviceGetPCIBusId)(bus.data(), bus.size(), index) != GPU(Success))
      static_cast<void>(GPU(GetLastError)());
    for (char& letter : bus) letter = static_cast<char>(std::tolower(letter));
    pci_address_ = bus.data();
  }

  std::string driver_folder() const { return "/sys/bus/pci/devices/" + pci_address_; }

  void put_identity(const std::string& arch, const std::string& driver, const moecheck_reply* reply) const {
    moecheck_put_text(reply, "device", properties_.name[0] != '\0' ? properties_.name : arch.c_str());
    moecheck_put_text(reply, "arch", arch.c_str());
    moecheck_put_text(reply, "driver", driver.c_str());
    moecheck_put_int(reply, "compute_units", properties_.multiProcessorCount);
    moecheck_put_int(reply, "memory_bytes", static_cast<int64_t>(properties_.totalGlobalMem));
  }

 private:
  Properties properties_{};
  std::string pci_address_;  // such as 0000:c1:00.0, or empty
  std::optional<Nvml> nvml_;
};

}  // namespace plumbing
