// The compile-time shape of one grouped GEMM kernel.
#pragma once

#include <type_traits>

#include "kernels/grouped_gemm.h"
#include "kernels/widen.cuh"

namespace cuda_backend {

template <Path kPathValue, WeightCode kCodeValue, Dtype kDtypeValue>
struct GemmConfig {
  static constexpr Path kPath = kPathValue;
  static constexpr WeightCode kCode = kCodeValue;
  static constexpr Dtype kDtype = kDtypeValue;

  static constexpr int kWarpgroupTiles = block_shape(kPath, kCode).warpgroup_tiles;
  static constexpr int kTiles = block_shape(kPath, kCode).tiles();
  static constexpr int kRows = kTiles * kTileRows;
  static constexpr int kUnit = block_shape(kPath, kCode).unit;
  static constexpr int kMaxUnits = block_shape(kPath, kCode).max_units;
  static constexpr int kTokens = kUnit * kMaxUnits;
  static constexpr int kMultiplierThreads = block_shape(kPath, kCode).warpgroups * kWarpgroupSize;
  static constexpr int kTileBytes = tile_bytes(kCode);

  static constexpr bool kBlockScaled = kCode == WeightCode::E4m3;
  static constexpr bool kRowScaled = kCode != WeightCode::Wide;

  using Sum = std::conditional_t<kCode == WeightCode::Int8, int32_t, float>;
};

// Calls visit(GemmConfig{}) with the configuration for these weights, one of kCodes.
template <Path kPath, WeightCode... kCodes, class Visit>
void visit_config(const PackedWeights& weights, Visit visit) {
  const auto visit_dtype = [&](auto bf16, auto fp16) {
    if (weights.code == bf16.kCode) weights.dtype == Dtype::Bf16 ? visit(bf16) : visit(fp16);
  };
  (visit_dtype(GemmConfig<kPath, kCodes, Dtype::Bf16>{}, GemmConfig<kPath, kCodes, Dtype::Fp16>{}), ...);
}

}  // namespace cuda_backend
