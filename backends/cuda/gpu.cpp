#include "gpu.h"

#include <cmath>

#include "errors.h"
#include "kernels/measure.h"

namespace cuda_backend {
namespace {

// Such as 13000 for 13.0, or 0.
int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

// Without a driver, the runtime would call it too old.
int with_driver(int index) {
  require(driver_version() != 0, "no CUDA device: there is no NVIDIA driver");
  return index;
}

}  // namespace

Gpu::Gpu(int index) : BasicDevice(with_driver(index)) {
  require(properties().major >= 8, std::string(properties().name) + " is older than sm_80");
}

void Gpu::describe(const moecheck_reply* reply) const {
  const int version = driver_version();
  const std::string arch = "sm_" + std::to_string(properties().major * 10 + properties().minor);
  std::string driver = "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  if (!is_hopper()) driver += "; this release's kernels for " + arch + " were compiled, not run";
  put_identity(arch, driver, reply);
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
    found = tables_
                .emplace(formula,
                         Tables{plumbing::upload(gate_table(formula)), plumbing::upload(up_table(formula))})
                .first;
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
  const size_t bytes = size_t{5} * properties().l2CacheSize;
  if (!flush_memory_) {
    flush_memory_ = allocate_device_memory(bytes);
    launch(FillRandom{flush_memory_.get(), bytes}, stream(handle));
  }
  launch(ReadAll{flush_memory_.get(), bytes, kTimeToQueueNs}, stream(handle));
}

}  // namespace cuda_backend
