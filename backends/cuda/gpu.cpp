#include "gpu.h"

#include <cmath>

#include "errors.h"
#include "kernels/measure.h"

namespace cuda_backend {
namespace {

template <class T>
DeviceMemory upload(const std::vector<T>& values) {
  if (values.empty()) return nullptr;
  DeviceMemory memory = allocate_device_memory(values.size() * sizeof(T));
  check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
  return memory;
}

}  // namespace

DeviceMemory allocate_device_memory(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return DeviceMemory(memory);
}

Gpu::Gpu(int index) : index_(index) {
  int driver = 0;
  int count = 0;
  cudaDriverGetVersion(&driver);
  require(driver != 0, "no CUDA device: there is no NVIDIA driver");
  const cudaError_t error = cudaGetDeviceCount(&count);
  require(error == cudaSuccess, std::string("no CUDA device: ") + cudaGetErrorString(error));
  require(index >= 0 && index < count,
          "no CUDA device " + std::to_string(index) + ": this machine has " + std::to_string(count));
  check(cudaGetDeviceProperties(&properties_, index));
  require(properties_.major >= 8, std::string(properties_.name) + " is older than sm_80");
  check(cudaSetDevice(index));
}

Activation Gpu::activation(const Call& call, Dtype dtype, bool shared) {
  ActivationFormula formula{
      static_cast<ActivationKind>(
          call.choice("activation", "silu",
                      {"silu", "gelu", "gelu_tanh", "relu", "relu2", "identity", "silu_step", "situ"})),
      dtype};
  formula.alpha = call.real("alpha", 1);
  formula.beta = call.real("beta", formula.kind == ActivationKind::Situ ? 1 : 0);
  const bool own_limit = shared && call.has_param("shared_limit");
  if (!own_limit || call.real("shared_limit", 0) != 0)
    formula.limit = call.real(own_limit ? "shared_limit" : "limit", formula.limit);
  require(!std::isnan(formula.alpha + formula.beta) && formula.limit > 0,
          "alpha, beta or limit is not valid");
  auto found = tables_.find(formula);
  if (found == tables_.end()) {
    found = tables_.emplace(formula, Tables{upload(gate_table(formula)), upload(up_table(formula))}).first;
  }
  return {.gate_table = static_cast<const uint16_t*>(found->second.gate.get()),
          .up_table = static_cast<const float*>(found->second.up.get()),
          .limit = formula.limit,
          .beta = formula.beta != 0 ? formula.beta : -0.0F,
          .adjusts_up = formula.beta != 0 || std::isfinite(formula.limit),
          .gated = call.flag("gated", true)};
}

bool Gpu::equal(const void* first, const void* second, size_t bytes, cudaStream_t handle) {
  int32_t differs = 0;
  if (!difference_flag_) difference_flag_ = allocate_device_memory(sizeof(differs));
  auto* flag = static_cast<int32_t*>(difference_flag_.get());
  check(cudaMemsetAsync(flag, 0, sizeof(differs), handle));
  launch(FindDifference{static_cast<const uint16_t*>(first), static_cast<const uint16_t*>(second),
                        static_cast<int64_t>(bytes / 2), flag},
         stream(handle));
  check(cudaMemcpyAsync(&differs, flag, sizeof(differs), cudaMemcpyDeviceToHost, handle));
  check(cudaStreamSynchronize(handle));
  return differs == 0;
}

void Gpu::flush_cache(cudaStream_t handle) {
  constexpr uint64_t kTimeToQueueNs = 150'000;
  const size_t bytes = size_t{5} * properties_.l2CacheSize;
  if (!flush_memory_) {
    flush_memory_ = allocate_device_memory(bytes);
    launch(FillRandom{flush_memory_.get(), bytes}, stream(handle));
  }
  launch(ReadAll{flush_memory_.get(), bytes, kTimeToQueueNs}, stream(handle));
}

}  // namespace cuda_backend
