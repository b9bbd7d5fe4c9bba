#include "kernels/launch.cuh"
#include "kernels/measure.h"
#include "kernels/numbers.cuh"

namespace cuda_backend {
namespace {

__device__ __forceinline__ uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

constexpr int kReadsAtOnce = 8;

__global__ void read_all(const __grid_constant__ ReadAll args) {
  const uint64_t start = now_ns();
  auto* vectors = static_cast<uint4*>(args.memory);
  const int64_t last = args.bytes / sizeof(uint4) - 1;
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < kReadsAtOnce; ++i) {
    const uint4 vector =
        __ldcg(vectors + min((int64_t{blockIdx.x} * kReadsAtOnce + i) * kRowThreads + threadIdx.x, last));
    mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  // A use that the compiler cannot remove. The memory is scratch.
  if (mixed == 0x9e3779b9U) vectors->x = mixed;
  while (grid_thread() == 0 && now_ns() - start < args.least_ns) __nanosleep(1000);
}

// SplitMix64, whose four 16-bit parts add up to nearly a normal value.
__device__ float random_normal(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  bits ^= bits >> 31;
  const int sum = int16_t(bits) + int16_t(bits >> 16) + int16_t(bits >> 32) + int16_t(bits >> 48);
  return sum * (1.732F / 65536);
}

__global__ void find_difference(const __grid_constant__ FindDifference args) {
  for (int64_t i = grid_thread(); i < args.count; i += grid_threads()) {
    if (args.first[i] != args.second[i]) *args.differs = 1;
  }
}

__global__ void fill_random(const __grid_constant__ FillRandom args) {
  for (int64_t i = grid_thread(); i < args.bytes / 2; i += grid_threads()) {
    const float low = random_normal(2 * i);
    const float high = random_normal(2 * i + 1);
    uint16_t bits = narrow(args.type == MmaInput::Bf16 ? Dtype::Bf16 : Dtype::Fp16, low);
    if (args.type == MmaInput::E4m3) bits = encode_e4m3(low, high);
    if (args.type == MmaInput::Int8)
      bits = uint8_t(__float2int_rn(low * 32)) | uint8_t(__float2int_rn(high * 32)) << 8;
    static_cast<uint16_t*>(args.memory)[i] = bits;
  }
}

}  // namespace

void launch(const ReadAll& args, const Stream& stream) {
  launch_kernel(read_all, {ceil_div<int64_t>(args.bytes, sizeof(uint4) * kReadsAtOnce * kRowThreads)}, stream,
                args);
}

void launch(const FindDifference& args, const Stream& stream) {
  launch_kernel(find_difference, strided_grid(args.count, stream), stream, args);
}

void launch(const FillRandom& args, const Stream& stream) {
  launch_kernel(fill_random, strided_grid(args.bytes / 2, stream), stream, args);
}

}  // namespace cuda_backend
