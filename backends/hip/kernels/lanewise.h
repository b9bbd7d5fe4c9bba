// The matrix instruction in plain code, with the hardware's lane maps: any 64 consecutive threads are a wave.
//
// gfx942's instructions follow CDNA3's published arithmetic. Nobody has published that of gfx950's, so they
// are chains of fused multiply-adds.
#pragma once

#include "kernels/block.h"
#include "kernels/cdna3_sum.h"
#include "kernels/lane_maps.h"

namespace hip_backend {

DEVICE constexpr bool is_compiled_for(Target /*target*/) { return true; }

// Lanes show each other their elements here, decoded, a micro block at a time.
struct WaveExchange {
  struct Side {
    uint32_t lines[kSide][kMicroBlock + 1];  // the odd pitch spreads lines over the banks
    float scales[kSide];
  };
  Side a;
  Side b;
};

template <class Mfma>
inline constexpr bool kFollowsCdna3 = Mfma::kTarget == Target::Gfx942 && Mfma::A::kElement != Element::Int8;

template <class Mfma, class Map>
DEVICE void show_block(const typename Map::Registers& registers, uint32_t scale, int block,
                       WaveExchange::Side& side) {
  const int lane = thread_index() % kWaveLanes;
#pragma unroll
  for (int i = 0; i < Map::kCount; ++i) {
    const int k = Map::k_of(lane, i);
    if (k / kMicroBlock != block) continue;
    const uint32_t code = registers.template field<Map::kBits>(i);
    uint32_t& shown = side.lines[line_of(lane)][k % kMicroBlock];
    if constexpr (kFollowsCdna3<Mfma>) {
      shown = as<uint32_t>(factor_of<Map::kElement>(code));
    } else {
      shown = as<uint32_t>(decode<Map::kElement>(code));
    }
  }
  if (Mfma::kScaled && scale_block(lane) == block) side.scales[line_of(lane)] = decode_e8m0(scale);
}

template <class Mfma, class Sum>
DEVICE Sum add_block(const WaveExchange& exchange, int row, int column, Sum sum) {
  constexpr int kLength = smaller(Mfma::kDepth, kMicroBlock);
  const uint32_t* a = exchange.a.lines[row];
  const uint32_t* b = exchange.b.lines[column];
  if constexpr (kFollowsCdna3<Mfma>) {
    using Step = Cdna3Step<Mfma::A::kElement>;
    for (int k = 0; k < kLength; k += Step::kLength)
      sum = Step::run(reinterpret_cast<const Factor*>(a + k), reinterpret_cast<const Factor*>(b + k), sum);
  } else if constexpr (Mfma::A::kElement == Element::Int8) {
    float products = 0;  // exact: below 2^24
    for (int k = 0; k < kLength; ++k) products += as<float>(a[k]) * as<float>(b[k]);
    sum = as<int32_t>(as<uint32_t>(sum) + as<uint32_t>(static_cast<int32_t>(products)));
  } else {
    const float a_scale = Mfma::kScaled ? exchange.a.scales[row] : 1;
    const float b_scale = Mfma::kScaled ? exchange.b.scales[column] : 1;
    for (int k = 0; k < kLength; ++k) sum = fmaf(as<float>(a[k]) * a_scale, as<float>(b[k]) * b_scale, sum);
  }
  return sum;
}

// The whole block calls it, with one `used_columns`: only so many columns of the result need be right.
template <class Mfma>
// NOLINTNEXTLINE(performance-unnecessary-value-param): a reference would move the registers to memory
__device__ __attribute__((noinline))
typename Mfma::Sums multiply(typename Mfma::Operands operands, typename Mfma::Sums c, int used_columns,
                             WaveExchange& exchange) {
  if (used_columns <= 0) return c;
  const int lane = thread_index() % kWaveLanes;
#pragma unroll 1
  for (int block = 0; block * kMicroBlock < Mfma::kDepth; ++block) {
    show_block<Mfma, typename Mfma::A>(operands.a, operands.a_scale, block, exchange.a);
    if (line_of(lane) < used_columns)
      show_block<Mfma, typename Mfma::B>(operands.b, operands.b_scale, block, exchange.b);
    __syncthreads();
    if (line_of(lane) < used_columns) {
#pragma unroll
      for (int i = 0; i < kLaneResults; ++i)
        c.value[i] = add_block<Mfma>(exchange, result_row(lane, i), line_of(lane), c.value[i]);
    }
    __syncthreads();
  }
  return c;
}

}  // namespace hip_backend
