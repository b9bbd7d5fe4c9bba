// One wgmma for each tile, with both operands in shared memory.
#include "confirm/cuda/kernels.h"
#include "confirm/cuda/tile_sums.cuh"

namespace moecheck::confirm {
namespace {

// Shared rows are 128 bytes apart, with the 128-byte swizzle. The instruction reads 32 bytes of each.
constexpr size_t kSharedWords = 32;

// Returns the matrix descriptor. `shared` must be aligned to 1024 bytes.
__device__ uint64_t stage(const uint32_t (*rows)[Tile::kWords], int count, uint32_t* shared) {
  for (int i = threadIdx.x; i < count * Tile::kWords; i += kTileThreads) {
    const int row = i / Tile::kWords;
    const int word = i % Tile::kWords;
    shared[row * kSharedWords + (word ^ row % 8 * 4)] = rows[row][word];
  }
  constexpr uint64_t kEightRowsApart = uint64_t{1024 >> 4} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowsApart | (__cvta_generic_to_shared(shared) & 0x3FFFF) >> 4;
}

// One statement from the fence to the wait, so that the compiler cannot touch the sums in between.
#define MOECHECK_WGMMA(form, modifiers)                                               \
  asm volatile(                                                                       \
      "{ .reg .pred add; setp.eq.b32 add, 0, 0; wgmma.fence.sync.aligned;\n"          \
      "wgmma.mma_async.sync.aligned." form " {%0, %1, %2, %3}, %4, %5, add" modifiers \
      ";\n"                                                                           \
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"           \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                \
      : "l"(a), "l"(b)                                                                \
      : "memory")

__global__ void multiply_with_wgmma(Instruction instruction, Tile* tiles) {
  __shared__ __align__(1024) uint32_t shared[(Tile::kRows + Tile::kColumns) * kSharedWords];
  Tile& tile = tiles[blockIdx.x];
  const uint64_t a = stage(tile.a, Tile::kRows, shared);
  const uint64_t b = stage(tile.b, Tile::kColumns, &shared[Tile::kRows * kSharedWords]);
  // wgmma reads shared memory through another path than the stores took.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  uint32_t d[4];
  for (int i = 0; i < 4; ++i) d[i] = lane_sum(tile, i);
  // NOLINTBEGIN(bugprone-branch-clone): the check cannot read assembly.
  switch (instruction) {
    case Instruction::WgmmaBf16:
      MOECHECK_WGMMA("m64n8k16.f32.bf16.bf16", ", 1, 1, 0, 0");
      break;
    case Instruction::WgmmaFp16:
      MOECHECK_WGMMA("m64n8k16.f32.f16.f16", ", 1, 1, 0, 0");
      break;
    case Instruction::WgmmaE4m3:
      MOECHECK_WGMMA("m64n8k32.f32.e4m3.e4m3", ", 1, 1");
      break;
    case Instruction::WgmmaE5m2:
      MOECHECK_WGMMA("m64n8k32.f32.e5m2.e5m2", ", 1, 1");
      break;
    case Instruction::WgmmaInt8:
      MOECHECK_WGMMA("m64n8k32.s32.s8.s8", "");
      break;
    default:
      __trap();
  }
  // NOLINTEND(bugprone-branch-clone)
  for (int i = 0; i < 4; ++i) lane_sum(tile, i) = d[i];
}

}  // namespace

void launch_wgmma(Instruction instruction, Tile* tiles, uint32_t count) {
  multiply_with_wgmma<<<count, kTileThreads>>>(instruction, tiles);
}

}  // namespace moecheck::confirm
