// Hopper's asynchronous matrix instruction: 64 rows by kWidth rows by 32 bytes.
#pragma once

#include <type_traits>

#include "kernels/mma.cuh"
#include "kernels/shared_memory.cuh"

namespace cuda_backend {

// Rows of 128 bytes with the 128-byte swizzle, from an address that is a multiple of 1024.
class MatrixDescriptor {
 public:
  __device__ __forceinline__ explicit MatrixDescriptor(const void* matrix)
      : low_((shared_address(matrix) & 0x3ffff) >> 4) {}

  // The operand of a step's `instruction`, which starts 32 bytes after the one before.
  __device__ __forceinline__ uint64_t operator[](int instruction) const {
    constexpr uint64_t kEightRowsApart = uint64_t{1024 >> 4} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRowsApart | (low_ + instruction * (32 >> 4));
  }

 private:
  uint32_t low_;
};

// One plain row, as the first of an operand without a swizzle. The other rows overlap it, 16 bytes apart, and
// their sums mean nothing.
class RowDescriptor {
 public:
  static constexpr int kOverrunBytes = 128;  // of an operand of 16 rows

  __device__ __forceinline__ explicit RowDescriptor(const void* row)
      : low_((shared_address(row) & 0x3ffff) >> 4 | 1 << 16) {}

  __device__ __forceinline__ uint64_t operator[](int instruction) const {
    return uint64_t{1} << 32 | (low_ + instruction * (32 >> 4));
  }

 private:
  uint32_t low_;
};

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that the sums change at a wait: this keeps their uses on their own side of it.
template <int kCount, class Sum>
__device__ __forceinline__ void pin(Sum* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

// Operands 0 to 5 are the inputs, passed as outputs so that the sums have the same numbers for every N.
#define MOECHECK_SUMS_16 "%6, %7, %8, %9, %10, %11, %12, %13"
#define MOECHECK_SUMS_32 MOECHECK_SUMS_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define MOECHECK_SUMS_48 MOECHECK_SUMS_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define MOECHECK_SUMS_64 MOECHECK_SUMS_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define MOECHECK_SUMS_80 MOECHECK_SUMS_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define MOECHECK_SUMS_96 MOECHECK_SUMS_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define MOECHECK_SUMS_112 MOECHECK_SUMS_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define MOECHECK_SUMS_128 MOECHECK_SUMS_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define MOECHECK_SUMS_144 MOECHECK_SUMS_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define MOECHECK_SUMS_160 MOECHECK_SUMS_144 ", %78, %79, %80, %81, %82, %83, %84, %85"

#define MOECHECK_BIND_8(c, i) \
  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define MOECHECK_BIND_16(c) MOECHECK_BIND_8(c, 0)
#define MOECHECK_BIND_32(c) MOECHECK_BIND_16(c), MOECHECK_BIND_8(c, 8)
#define MOECHECK_BIND_48(c) MOECHECK_BIND_32(c), MOECHECK_BIND_8(c, 16)
#define MOECHECK_BIND_64(c) MOECHECK_BIND_48(c), MOECHECK_BIND_8(c, 24)
#define MOECHECK_BIND_80(c) MOECHECK_BIND_64(c), MOECHECK_BIND_8(c, 32)
#define MOECHECK_BIND_96(c) MOECHECK_BIND_80(c), MOECHECK_BIND_8(c, 40)
#define MOECHECK_BIND_112(c) MOECHECK_BIND_96(c), MOECHECK_BIND_8(c, 48)
#define MOECHECK_BIND_128(c) MOECHECK_BIND_112(c), MOECHECK_BIND_8(c, 56)
#define MOECHECK_BIND_144(c) MOECHECK_BIND_128(c), MOECHECK_BIND_8(c, 64)
#define MOECHECK_BIND_160(c) MOECHECK_BIND_144(c), MOECHECK_BIND_8(c, 72)

#define MOECHECK_WGMMA(n, shape, a_operand, modifiers, sum)                                           \
  asm volatile(                                                                                       \
      "{ .reg .pred add; setp.ne.b32 add, %5, 0;\n"                                                   \
      "wgmma.mma_async.sync.aligned.m64n" #n shape " {" MOECHECK_SUMS_##n "}, " a_operand             \
                                                                          ", %4, add" modifiers "; }" \
      : MOECHECK_BIND_A, "+l"(b), "+r"(add), MOECHECK_BIND_##n(sum))

#define MOECHECK_FOR_WIDTH(...)                                  \
  if constexpr (kWidth == 16) MOECHECK_WGMMA(16, __VA_ARGS__);   \
  if constexpr (kWidth == 32) MOECHECK_WGMMA(32, __VA_ARGS__);   \
  if constexpr (kWidth == 48) MOECHECK_WGMMA(48, __VA_ARGS__);   \
  if constexpr (kWidth == 64) MOECHECK_WGMMA(64, __VA_ARGS__);   \
  if constexpr (kWidth == 80) MOECHECK_WGMMA(80, __VA_ARGS__);   \
  if constexpr (kWidth == 96) MOECHECK_WGMMA(96, __VA_ARGS__);   \
  if constexpr (kWidth == 112) MOECHECK_WGMMA(112, __VA_ARGS__); \
  if constexpr (kWidth == 128) MOECHECK_WGMMA(128, __VA_ARGS__); \
  if constexpr (kWidth == 144) MOECHECK_WGMMA(144, __VA_ARGS__); \
  if constexpr (kWidth == 160) MOECHECK_WGMMA(160, __VA_ARGS__); \
  static_assert(kWidth % 16 == 0 && kWidth <= 160)

// d = a * b + (add ? d : 0), with both operands in shared memory.
template <MmaInput kInput, int kWidth>
__device__ __forceinline__ void wgmma(MmaSum<kInput>* d, uint64_t a, uint64_t b, uint32_t add = 1) {
  uint32_t unused[3] = {};
#define MOECHECK_BIND_A "+l"(a), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2])
  if constexpr (kInput == MmaInput::Bf16) {
    MOECHECK_FOR_WIDTH("k16.f32.bf16.bf16", "%0", ", 1, 1, 0, 0", "+f");
  } else if constexpr (kInput == MmaInput::Fp16) {
    MOECHECK_FOR_WIDTH("k16.f32.f16.f16", "%0", ", 1, 1, 0, 0", "+f");
  } else if constexpr (kInput == MmaInput::E4m3) {
    MOECHECK_FOR_WIDTH("k32.f32.e4m3.e4m3", "%0", ", 1, 1", "+f");
  } else {
    MOECHECK_FOR_WIDTH("k32.s32.s8.s8", "%0", "", "+r");
  }
#undef MOECHECK_BIND_A
}

// The same with a in registers, which must not change until the instruction is complete.
template <MmaInput kInput, int kWidth>
__device__ __forceinline__ void wgmma(float* d, uint32_t (&a)[4], uint64_t b, uint32_t add = 1) {
#define MOECHECK_BIND_A "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])
  if constexpr (kInput == MmaInput::Bf16) {
    MOECHECK_FOR_WIDTH("k16.f32.bf16.bf16", "{%0, %1, %2, %3}", ", 1, 1, 0", "+f");
  } else {
    MOECHECK_FOR_WIDTH("k16.f32.f16.f16", "{%0, %1, %2, %3}", ", 1, 1, 0", "+f");
  }
#undef MOECHECK_BIND_A
}

}  // namespace cuda_backend
