#include "gpu.h"

#include <algorithm>
#include <cmath>

#include "errors.h"
#include "kernels/measure.h"
#include "kernels/transfer.h"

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
  const bool gated = call.flag("gated", true);
  return {.gate_table = static_cast<const uint16_t*>(found->second.gate.get()),
          .up_table = static_cast<const float*>(found->second.up.get()),
          .limit = formula.limit,
          .beta = formula.beta != 0 ? formula.beta : -0.0F,
          .adjusts_up = formula.beta != 0 || std::isfinite(formula.limit),
          .gated = gated,
          .is_bf16_silu = gated && formula == ActivationFormula{ActivationKind::Silu, Dtype::Bf16}};
}

int32_t* Gpu::cleared_flag() {
  if (!differs_) {
    void* flag = nullptr;
    allocate_pinned(*this, sizeof(int32_t), &flag);
    differs_.reset(static_cast<int32_t*>(flag), deallocate_pinned);
  }
  *differs_ = 0;
  return differs_.get();
}

bool Gpu::equal(const void* first, const void* second, size_t bytes, cudaStream_t handle) {
  launch(FindDifference{static_cast<const uint16_t*>(first), static_cast<const uint16_t*>(second),
                        static_cast<int64_t>(bytes / 2), cleared_flag()},
         stream(handle));
  check(cudaStreamSynchronize(handle));
  return *differs_ == 0;
}

void Gpu::allocate_pinned(Gpu& /*gpu*/, size_t bytes, void** memory) { check(cudaMallocHost(memory, bytes)); }

bool Gpu::transfer(std::span<const moecheck_span> spans, cudaStream_t handle) {
  MoveBytes batch{.differs = cleared_flag()};
  for (size_t first = 0; first < spans.size(); first += batch.count) {
    batch.count = static_cast<int>(std::min<size_t>(spans.size() - first, MoveBytes::kMostSpans));
    std::ranges::copy(spans.subspan(first, batch.count), batch.spans);
    launch(batch, stream(handle));
  }
  check(cudaStreamSynchronize(handle));
  return *differs_ == 0;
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
