// The approximate functions, as instructions and as CUDA's library has them.
#include "confirm/cuda/kernels.h"

namespace moecheck::confirm {
namespace {

constexpr uint32_t kThreads = 256;

__device__ uint32_t apply(Function function, uint32_t x_bits, uint32_t y_bits) {
  float x = __uint_as_float(x_bits);
  const float y = __uint_as_float(y_bits);
  auto half = static_cast<uint16_t>(x_bits);
  // NOLINTBEGIN(bugprone-branch-clone): the check cannot read assembly.
  switch (function) {
    case Function::Rcp:
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      break;
    case Function::Rsqrt:
      asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
      break;
    case Function::Ex2:
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      break;
    case Function::Tanh:
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      break;
    case Function::TanhF16:
      asm("tanh.approx.f16 %0, %0;" : "+h"(half));
      return half;
    case Function::Ex2F16:
      asm("ex2.approx.f16 %0, %0;" : "+h"(half));
      return half;
#if __CUDA_ARCH__ >= 900
    case Function::TanhBf16:
      asm("tanh.approx.bf16 %0, %0;" : "+h"(half));
      return half;
    case Function::Ex2Bf16:
      asm("ex2.approx.ftz.bf16 %0, %0;" : "+h"(half));
      return half;
#endif
    case Function::Ex2Subnormal:
      asm("ex2.approx.f32 %0, %0;" : "+f"(x));
      break;
    case Function::FastExp:
      x = __expf(x);
      break;
    case Function::Expf:
      x = expf(x);
      break;
    case Function::Tanhf:
      x = tanhf(x);
      break;
    case Function::Erff:
      x = erff(x);
      break;
    case Function::DivideApprox:
      asm("div.approx.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
      break;
    case Function::DivideFull:
      asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
      break;
    default:
      __trap();
  }
  // NOLINTEND(bugprone-branch-clone)
  return __float_as_uint(x);
}

__global__ void apply_to_each(Function function, uint32_t* x, const uint32_t* y, uint32_t count) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) x[i] = apply(function, x[i], y[i]);
}

__global__ void sum_blocks(Function function, const uint32_t* blocks, unsigned long long* checksums) {
  const uint32_t first = blocks[blockIdx.x] * kBlockSize;
  uint64_t sum = 0;
#pragma unroll 1
  for (uint32_t place = threadIdx.x; place < kBlockSize; place += kThreads) {
    sum += checksum_term(place, apply(function, first + place, 0));
  }
  atomicAdd(&checksums[blockIdx.x], sum);
}

}  // namespace

void launch_function(Function function, uint32_t* x, const uint32_t* y, uint32_t count) {
  apply_to_each<<<(count + kThreads - 1) / kThreads, kThreads>>>(function, x, y, count);
}

void launch_checksums(Function function, const uint32_t* blocks, uint64_t* checksums, uint32_t count) {
  sum_blocks<<<count, kThreads>>>(function, blocks, reinterpret_cast<unsigned long long*>(checksums));
}

}  // namespace moecheck::confirm
