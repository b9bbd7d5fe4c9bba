#include "kernels/hopper.cuh"
#include "kernels/measure.h"
#include "kernels/wgmma.cuh"

namespace cuda_backend {
namespace {

constexpr int kThreads = MultiplyInPlace::kWeightRows / 64 * 128;
constexpr int kTokens = MultiplyInPlace::kTokens;

template <MmaInput kInput>
__global__ void __launch_bounds__(kThreads) multiply_in_place(const __grid_constant__ MultiplyInPlace args) {
  extern __shared__ __align__(1024) uint4 operands[];
  for (int i = threadIdx.x; i < MultiplyInPlace::kBytes / 16; i += kThreads) {
    operands[i] = static_cast<const uint4*>(args.operands)[i];
  }
  fence_async_proxy();
  __syncthreads();

  const MatrixDescriptor tokens(operands);
  const MatrixDescriptor weights(operands + (kTokens + threadIdx.x / 128 * 64) * size_t{8});
  MmaSum<kInput> sums[kTokens / 2] = {};
  pin<kTokens / 2>(sums);
#pragma unroll 1
  for (int step = 0; step < args.steps; ++step) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma<kInput, kTokens>(sums, weights[i], tokens[i]);
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin<kTokens / 2>(sums);
  // A use that the compiler cannot remove. The memory is scratch.
  if (sums[0] == 12345) *static_cast<uint8_t*>(args.operands) = 0;
}

}  // namespace

void launch(const MultiplyInPlace& args, const Stream& stream) {
  void (*const kernels[])(MultiplyInPlace) = {
      multiply_in_place<MmaInput::Bf16>, multiply_in_place<MmaInput::Fp16>, multiply_in_place<MmaInput::E4m3>,
      multiply_in_place<MmaInput::Int8>};
  launch_kernel(kernels[static_cast<int>(args.type)],
                {stream.multiprocessors, kThreads, MultiplyInPlace::kBytes}, stream, args);
}

}  // namespace cuda_backend
