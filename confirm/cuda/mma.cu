// One mma.sync for each 16 rows of a tile.
#include "confirm/cuda/kernels.h"
#include "confirm/cuda/tile_sums.cuh"

namespace moecheck::confirm {
namespace {

// The sums are untyped registers, which PTX takes as floats or as integers.
#define MOECHECK_MMA(form, operands)                                                         \
  asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, " operands ", {%0, %1, %2, %3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define MOECHECK_MMA_WHOLE_ROW(form) MOECHECK_MMA(form, "{%4, %5, %6, %7}, {%8, %9}")
#define MOECHECK_MMA_HALF_ROW(form) MOECHECK_MMA(form, "{%4, %5}, {%8}")

__global__ void multiply_with_mma(Instruction instruction, Tile* tiles) {
  Tile& tile = tiles[blockIdx.x];
  const int word = threadIdx.x % 4;
  uint32_t a[4];
  uint32_t d[4];
  for (int i = 0; i < 4; ++i) {
    a[i] = tile.a[lane_row() + i % 2 * 8][word + i / 2 * 4];
    d[i] = lane_sum(tile, i);
  }
  const uint32_t b[2] = {tile.b[lane_row() % 8][word], tile.b[lane_row() % 8][word + 4]};
  // NOLINTBEGIN(bugprone-branch-clone): the check cannot read assembly.
  switch (instruction) {
    case Instruction::MmaBf16:
      MOECHECK_MMA_WHOLE_ROW("m16n8k16.row.col.f32.bf16.bf16.f32");
      break;
    case Instruction::MmaFp16:
      MOECHECK_MMA_WHOLE_ROW("m16n8k16.row.col.f32.f16.f16.f32");
      break;
    case Instruction::MmaBf16K8:
      MOECHECK_MMA_HALF_ROW("m16n8k8.row.col.f32.bf16.bf16.f32");
      break;
    case Instruction::MmaFp16K8:
      MOECHECK_MMA_HALF_ROW("m16n8k8.row.col.f32.f16.f16.f32");
      break;
#if __CUDA_ARCH__ >= 890
    case Instruction::MmaE4m3:
      MOECHECK_MMA_WHOLE_ROW("m16n8k32.row.col.f32.e4m3.e4m3.f32");
      break;
    case Instruction::MmaE5m2:
      MOECHECK_MMA_WHOLE_ROW("m16n8k32.row.col.f32.e5m2.e5m2.f32");
      break;
#endif
    case Instruction::MmaInt8:
      MOECHECK_MMA_WHOLE_ROW("m16n8k32.row.col.s32.s8.s8.s32");
      break;
    case Instruction::MmaInt8Saturating:
      MOECHECK_MMA_WHOLE_ROW("m16n8k32.row.col.satfinite.s32.s8.s8.s32");
      break;
    default:
      __trap();
  }
  // NOLINTEND(bugprone-branch-clone)
  for (int i = 0; i < 4; ++i) lane_sum(tile, i) = d[i];
}

}  // namespace

void launch_mma(Instruction instruction, Tile* tiles, uint32_t count) {
  multiply_with_mma<<<count, kTileThreads>>>(instruction, tiles);
}

}  // namespace moecheck::confirm
